MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
# The release that CI tests. Override it to match your CUDA driver: make serve TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: serve test lint

serve: .venv/installed
	exec $(BIN)/kvrelay serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@
