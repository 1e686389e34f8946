PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LAYERS ?= 48
PYTEST = $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
DIGEST = $(BIN)/python fnx/system/sources.py
VOUCHED = fnx/system/sources.sha256
# Packages are compiled on first use. Without their bytecode, each process would take 3 s longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint vouch bits docs processes ideas quick emulated fuzz parity full-size speed gpu-plan gpu-check bundled

demo: $(VENV)/.installed
	$(BIN)/fnx demo

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

# Those, the slow ones, and those of `processes`, `ideas`, `quick` and `emulated`, in one run.
test-all: $(VENV)/.installed-dev
	$(PYTEST) -o norecursedirs='.* fullsize parity'

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DIGEST) | cmp -s - $(VOUCHED) || { echo "Traced code has changed; see \`make vouch\`."; false; }

# Declares that the traced code reads nothing but its arguments. See docs/compiling.md.
vouch: $(VENV)/.installed
	$(DIGEST) > $(VOUCHED)

# Writes fnx/bundled/bits.json anew, after a deliberate change of bits. See docs/arithmetic.md.
bits: $(VENV)/.installed
	$(BIN)/python -c 'from fnx.diagnostics import bits; bits.rewrite()'

# Writes docs/api.md and docs/figures.md. RUN names folders of experiments' results to keep.
docs: $(VENV)/.installed
	$(BIN)/python -m tools.api_page
	$(BIN)/python -m tools.figures_page $(RUN:%=--keep=%)

processes: $(VENV)/.installed-dev
	$(PYTEST) tests/processes

ideas: $(VENV)/.installed-dev
	$(PYTEST) tests/ideas

quick: $(VENV)/.installed-dev
	$(PYTEST) tests/quick

emulated: $(VENV)/.installed-dev
	$(PYTEST) tests/emulated

fuzz: $(VENV)/.installed-dev
	$(BIN)/python -m tests.fuzz 1000

# Unsloth's pins would replace the transformers and peft that fnx is compared with.
parity: $(VENV)/.installed-parity
	$(BIN)/python -m pip install --quiet --no-deps unsloth==2026.10.9 unsloth-zoo==2026.12.13
	$(BIN)/pytest tests/parity

full-size: $(VENV)/.installed-dev
	$(BIN)/pytest tests/fullsize --durations=0

speed: $(VENV)/.installed-peers
	$(BIN)/python -m experiments.speed --out=runs/speed

# In an environment of its own, since JAX complains of its CUDA plugin wherever there is no GPU.
gpu-plan:
	$(MAKE) VENV=$(VENV)-plan $(VENV)-plan/.installed-plan
	$(VENV)-plan/bin/python -m experiments.gpu_plan --layers=$(LAYERS) $(CARDS:%=--cards=%) --out=runs/gpu-plan

gpu-check: $(VENV)/.installed-dev $(VENV)/.installed-cuda
	$(BIN)/python -m experiments.gpu_check --out=runs/gpu-check

bundled: $(VENV)/.installed
	$(BIN)/fnx train --stdlib --out=runs/bundled
	cp runs/bundled/model/* fnx/bundled/

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fnx needs Python 3.11+: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@ $(VENV)/.installed
