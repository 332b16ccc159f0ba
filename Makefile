MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
# The release that CI tests. Override it to match your CUDA driver: make serve TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
BIN := .venv/bin
C_SOURCES := $(wildcard kernels/kvrelay_kernels/cpu/csrc/* tests/cpu/*/*.h)

.PHONY: serve test test-gpu chaos lint tools bytecode

serve: bytecode
	exec $(BIN)/kvrelay serve $(MODEL) $(ARGS)

test: .venv/installed-dev tools bytecode
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/python -m tests.gpu.run $(ARGS)

chaos: .venv/installed-dev tools
	REQUIRE_TOOLS=1 $(BIN)/pytest -m chaos -s tests/cluster/test_chaos.py $(ARGS)

tools: .venv/installed-dev
	tests/get-tools .venv/tools

# An editable install compiles nothing. Where Python may not cache bytecode itself, as in many
# containers, every process would then spend a second on it.
bytecode: .venv/installed
	@$(BIN)/python -m compileall -q kernels shared services

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable ".[dev]"
	@# Tests run SGLang's own client against our server.
	$(BIN)/pip install --no-deps --no-compile --upgrade --target .venv/sglang sglang==1.0.1
	touch $@
