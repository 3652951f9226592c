PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-lowest lint golden reports

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bench run --suite digits-lt --profile small

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-lowest: install
	.ci/lowest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

golden: install
	$(BIN)/python tests/support/golden.py

reports: install
	$(BIN)/python -m bench.report.publish
