PYTHON ?= python3
SHELL := bash
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILED := pyproject.toml setup.py $(wildcard fastcore/* protos/changeover/v1/* protos/changeover/internal/v1/*)

.PHONY: install bytecode demo test test-simulator test-commands test-browser screenshot test-kubernetes test-upgrade test-postgres test-sanitized wheel test-package test-lowest record-release soak bench bench-peers reference lint format clean

install: .venv/test-installed

# Of all that pip says, these show how far it has got.
STEPS := Installing build dependencies: started|Cythonizing .*|^Collecting [A-Za-z0-9._-]+|building '.*' extension|^Installing collected packages

# The product alone, which is all that the demo needs.
.venv/installed: $(COMPILED)
	@echo "Building changeover into .venv. The first time, this takes a few minutes."
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@set -o pipefail; PYTHONUNBUFFERED=1 $(BIN)/python -m pip install --verbose --editable . 2>&1 \
		| tee .venv/install.log | grep --line-buffered -oE "$(STEPS)" \
		|| { tail -40 .venv/install.log; echo "The build failed: see .venv/install.log"; exit 1; }
	@touch $@

# Only what an extra lists, since asking pip for `.[test]` would compile the core again.
LIST_EXTRAS := import sys, tomllib; \
	extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	print(*(each for name in sys.argv[1:] for each in extras[name]), sep="\n")

.venv/test-installed: .venv/installed
	@echo "Installing what the tests need."
	@$(PIP) -r <($(BIN)/python -c '$(LIST_EXTRAS)' test)
	@touch $@

.venv/browser-installed: .venv/test-installed
	@echo "Installing what drives the browser."
	@$(PIP) -r <($(BIN)/python -c '$(LIST_EXTRAS)' browser)
	@touch $@

.venv/lint-installed: .venv/installed
	@echo "Installing the checkers."
	@$(PIP) -r <($(BIN)/python -c '$(LIST_EXTRAS)' test lint)
	@touch $@

demo: .venv/installed
	$(BIN)/changeover demo

# Tests and benchmarks start many processes, which must not each compile the sources again.
bytecode: install
	$(BIN)/python -m compileall -q services

# These start processes for nearly every test, which would make `make test` too slow to run often.
COMMANDS := $(filter-out %/test_real_bounces.py,$(wildcard tests/end_to_end/test_*.py)) tests/cluster tests/load

test: bytecode
	$(BIN)/pytest -q -n 3 --dist loadfile $(addprefix --ignore=,$(COMMANDS) tests/simulation/soak)

test-simulator: bytecode
	$(BIN)/pytest -q -n 2 tests/simulation/soak

test-commands: bytecode
	$(BIN)/pytest -q -n 3 --dist loadfile $(COMMANDS)

test-browser: bytecode .venv/browser-installed
	$(BIN)/pytest -q tests/in_browser

screenshot: .venv/browser-installed
	$(BIN)/python -m tests.in_browser.screenshot docs/page.png

test-kubernetes: bytecode
	tests/on_kubernetes/run $(BIN)/pytest -q tests/on_kubernetes

test-upgrade: bytecode build/release/installed
	tests/on_kubernetes/run $(BIN)/pytest -q tests/upgrades

test-postgres: bytecode
	$(BIN)/pytest -q tests/on_postgres

test-sanitized: install
	tests/fastcore/sanitized $(BIN)/python

SEEDS ?= 200
soak: install
	$(BIN)/python -m tests.simulation.soak $(if $(REPLAY),--replay $(REPLAY),--seeds $(SEEDS)) \
		$(if $(GUARDED),--guarded) $(if $(PREVIEWS),--previews) $(if $(MAINTENANCE),--maintenance)

RUNS ?= 3
bench: bytecode $(if $(filter page,$(ONLY)),.venv/browser-installed) build/release/installed
	$(BIN)/python -m tests.benchmarks --runs $(RUNS) $(ONLY)

# Release 0.1.0, from git's history, to upgrade from and to compare the benchmarks with.
build/release/installed:
	rm -rf build/release && $(PYTHON) -m venv build/release && mkdir build/release/source
	git archive 94fe3d7 | tar -x -C build/release/source
	build/release/bin/python -m pip install --quiet --disable-pip-version-check build/release/source
	touch $@

bench-peers: bytecode
	tests/on_kubernetes/run $(BIN)/python -m tests.benchmarks --peers --runs $(RUNS) $(ONLY)

# A wheel that is built from the source distribution, so that a file missing from either shows.
wheel: install
	rm -rf dist && mkdir dist
	$(PIP) build
	$(BIN)/python -m build > dist/build.log

# The demo, installed from that wheel outside the checkout, with the newest dependencies.
test-package: wheel
	tests/compatibility/installed $(PYTHON) dist/*.whl

# The same, with the lowest version of each dependency that pyproject.toml allows.
test-lowest: wheel
	tests/compatibility/installed $(PYTHON) dist/*.whl --lowest

record-release: .venv/lint-installed
	$(BIN)/python -m tests.compatibility.record

# The manual's pages of calls, commands and error reasons.
reference: .venv/installed
	$(BIN)/python -m tests.manual

lint: .venv/lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(abspath $(BIN)):$$PATH" cython-lint fastcore/*
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m tests.manual --check

format: .venv/lint-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/buf format --write

clean:
	git clean -dfX
