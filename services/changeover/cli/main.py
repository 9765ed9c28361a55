"""The command's entry point, and the one place where errors become messages and exit statuses.

gRPC and the API take most of a command's time to import, so nothing here imports them until needed.
"""

import os
import sys

import click

from changeover.cli.catalog import Catalog

# gRPC's core would otherwise write its own diagnostics to the user's terminal.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


@click.group(cls=Catalog, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="changeover")
def cli() -> None:
    """Replace what is running on a cluster without taking it down.

    Exit status: 0 done; 1 failed, blocked for good or timed out; 2 bad input.
    """


def run(arguments: list[str]) -> int:
    try:
        return cli.main(arguments, prog_name="changeover", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return INTERRUPTED
    except Exception as error:
        return _report(error, is_verbose="-v" in arguments or "--verbose" in arguments)


def _report(error: Exception, is_verbose: bool) -> int:
    import traceback

    from changeover.cli.output import complain
    from changeover.client import Code, NotDoneError, ServiceError
    from changeover.runtime.config.home import SetupError
    from changeover.specs.validation import InvalidInputError
    from changeover.yamlfiles.documents import FileError

    match error:
        case FileError() | InvalidInputError():
            complain(str(error))
            return BAD_INPUT
        case UnicodeEncodeError():
            complain("an argument is not valid UTF-8")
            return BAD_INPUT
        case ServiceError():
            complain(error.message)
            return BAD_INPUT if error.code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND) else FAILED
        case NotDoneError() | SetupError() | OSError():
            complain(str(error))
        case _:
            if is_verbose:
                traceback.print_exception(error)
            complain(f"this is a bug in changeover; -v shows where: {error!r}")
    return FAILED


def main() -> None:
    sys.exit(run(sys.argv[1:]))
