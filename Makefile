# Every target sets up what it needs in .venv. EXTRAS=nvfuser-cu128 or nvfuser-cu130 takes torch 2.10 and nvFuser.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= newest
WORKERS ?= 2
SUITES ?=

comma := ,
BIN := $(VENV)/bin
installed = $(VENV)/.installed-$(1)$(if $(EXTRAS),$(comma)$(EXTRAS))

# pip compiles nothing here, so without a cache each test process would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-short test-older test-stacks test-models lint soak bench figures tables
.PRECIOUS: $(VENV)/.installed-%

setup: $(call installed,test) $(call installed,lint)

demo: $(call installed,test)
	$(BIN)/python -m thunder_lossfuse

test: $(call installed,test)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# What depends most on the versions of torch, Triton, transformers and TRL.
SHORT := platform thunder/capture thunder/test_explain.py thunder/operators/test_semantics.py \
	thunder/huggingface/test_loss_only_in_use.py thunder/repairs/test_attention_gradients.py ops/test_functional_linear.py \
	deferred/test_stand_in.py deferred/test_models.py kernels/test_compilation.py::test_the_heads_binaries \
	deferred/test_hooks.py deferred/test_checkpoints.py trl/test_trainers.py::test_sft

test-short:
	$(MAKE) test ARGS='$(SHORT:%=tests/%) $(ARGS)'

test-older:
	$(MAKE) test-short VENV=.venv-older EXTRAS=older

# Each of these pins releases of its own, and needs none of them for its head.
ENGINES := litgpt==0.5.13 openrlhf==0.11.2 torchtitan==0.4.0 verl==0.9.1

test-stacks:
	$(MAKE) .venv-stacks/.engines test VENV=.venv-stacks EXTRAS=$(EXTRAS),stacks ARGS='tests/stacks $(ARGS)'

test-models:
	$(MAKE) test ARGS='tests/deferred/test_architectures.py -m "" -rs $(ARGS)'

lint: $(call installed,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

soak: $(call installed,test)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/soak -m gpu -n $(WORKERS) --dist worksteal -rs $(ARGS)

bench: $(call installed,bench)
	$(BIN)/python -m benchmarks $(SUITES)
	$(MAKE) figures

figures tables: $(call installed,test)
	$(BIN)/python -m benchmarks.figures

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.engines: Makefile $(call installed,test)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps $(ENGINES)
	touch '$@'

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch '$@'
