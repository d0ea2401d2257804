# Every target sets up what it needs in .venv. EXTRAS=nvfuser-cu128 or nvfuser-cu130 adds nvFuser.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
WORKERS ?= 2
SUITES ?= from_logits functional from_hidden post_training models

comma := ,
BIN := $(VENV)/bin
installed = $(VENV)/.installed-$(1)$(if $(EXTRAS),$(comma)$(EXTRAS))

# pip compiles nothing here, so without a cache each test process would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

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
	$(BIN)/lint-imports --no-cache

bench: $(call installed,bench)
	$(BIN)/python -c "import thunder, torch; assert torch.cuda.is_available() and thunder.get_executor('nvfuser'), 'The benchmarks need a GPU and nvFuser: see docs/install.md'"
	for suite in $(SUITES); do \
		$(BIN)/python -m pytest benchmarks/test_$$suite.py -v -rs --benchmark-json $(VENV)/results.json || exit; \
		mv $(VENV)/results.json benchmarks/results/$$suite.json; \
	done
	$(MAKE) tables

tables: $(call installed,test)
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.plot

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch '$@'
