PYTHON ?= python3
# For an accelerator: make install EXTRAS=cuda
EXTRAS ?=
BIN := .venv/bin

.PHONY: install quickstart test lint benchmark

install: $(BIN)/python
	$(BIN)/python -m pip install -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch .venv/installed

quickstart: .venv/installed
	$(BIN)/python -m jaxdiff.main --config=configs/quickstart.py

# The tests start many processes, which without cached bytecode would each compile their imports.
test: .venv/test-installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/test-installed
	$(BIN)/python -m benchmarks.run

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg
	$(MAKE) install

.venv/test-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[test]"
	@touch $@ .venv/installed
