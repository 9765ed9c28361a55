"""Compiles the protos and the Cython core. The rest of the build is in pyproject.toml."""

import os
from importlib import resources
from pathlib import Path

from Cython.Build import cythonize
from google.rpc import status_pb2
from grpc_tools import protoc
from setuptools import Extension, setup

CORES = os.cpu_count() or 1


def compile_protos() -> None:
    includes = ["-Iprotos", f"-I{resources.files('grpc_tools') / '_proto'}"]
    # What errors carry, so that a client can decode their reasons from the descriptor set alone.
    includes.append(f"-Igoogle/rpc={Path(status_pb2.__file__).parent}")
    errors = ["google/rpc/status.proto", "google/rpc/error_details.proto"]
    public = sorted(map(str, Path("protos/changeover/v1").glob("*.proto")))
    internal = sorted(map(str, Path("protos/changeover/internal/v1").glob("*.proto")))
    services = [name for name in public if name.endswith("_service.proto")]
    protoset = "--descriptor_set_out=services/changeover/v1/api.protoset"
    for arguments in (
        ["--python_out=services", "--mypy_out=quiet:services", *public, *internal],
        ["--grpc_python_out=services", "--mypy_grpc_out=quiet:services", *services],
        [protoset, "--include_imports", "--include_source_info", *public, *errors],
    ):
        if protoc.main(["protoc", *includes, *arguments]) != 0:
            raise SystemExit("protoc failed")  # An editable install swallows other exceptions.
    for package in ("v1", "internal", "internal/v1"):
        Path("services/changeover", package, "__init__.py").touch()


compile_protos()  # Before setup(), so that package discovery finds the generated code.
setup(
    options={"build_ext": {"parallel": CORES}},
    ext_modules=cythonize(
        [
            Extension(
                f"changeover.fastcore.{source.stem}",
                [str(source)],
                language="c++",
                extra_compile_args=["-std=c++17", "-O3", "-g0"],
            )
            for source in sorted(Path("fastcore").glob("*.pyx"))
        ],
        nthreads=CORES,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False},
    ),
)
