PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# $(call require_python,PYTHON,FIX) stops make with one line, where a failing command would add make's own.
python_problem = $(shell $(1) scripts/check_python.py 2>/dev/null || echo "cannot run $(1)")
stop_if = $(if $(1),$(error $(1); $(2)))
require_python = $(call stop_if,$(call python_problem,$(1)),$(2))

.PHONY: chat test test-long test-gpu lint

chat: $(VENV)/.installed
	@$(BIN)/llamakv chat $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-long: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal --long $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python scripts/with_gpu.py -m pytest tests/gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict llamakv scripts/install.py scripts/with_gpu.py
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(call require_python,$(PYTHON),install what is needed or name another Python: make PYTHON=python3.12)
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(call require_python,$(BIN)/python,delete $(VENV) and run make again)
	@$(BIN)/python scripts/install.py serve,tables,remote
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(call require_python,$(BIN)/python,delete $(VENV) and run make again)
	@$(BIN)/python scripts/install.py dev,tables
	@touch $@ $(VENV)/.installed
