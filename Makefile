# Every target sets up what it needs in .venv. EXTRAS=nvfuser-cu128 or nvfuser-cu130 adds nvFuser.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
WORKERS ?= 2

comma := ,
BIN := $(VENV)/bin
installed = $(VENV)/.installed-$(1)$(if $(EXTRAS),$(comma)$(EXTRAS))

.PHONY: demo test lint bench tables
.PRECIOUS: $(VENV)/.installed-%

demo: $(call installed,test)
	$(BIN)/python -m thunder_lossfuse

test: $(call installed,test)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(call installed,bench)
	$(BIN)/python -c "import thunder, torch; assert torch.cuda.is_available() and thunder.get_executor('nvfuser'), 'The benchmarks need a GPU and nvFuser: see docs/install.md'"
	$(BIN)/python -m pytest benchmarks -v -rs --benchmark-json $(VENV)/results.json
	mv $(VENV)/results.json benchmarks/results.json
	$(BIN)/python -m benchmarks.tables

tables: $(call installed,test)
	$(BIN)/python -m benchmarks.tables

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch '$@'
