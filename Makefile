PYTHON ?= python3
BIN = .venv/bin
export DGLBACKEND = pytorch
# Or each process that a test starts would compile torchsan again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu lint bench docs corpus

# Python 3.11 and pip are all that is needed. The demo installs only what it uses.
.venv/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[torch]" numpy
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m "not slow"

test-slow: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow

test-gpu: .venv/.dev
	$(BIN)/python -c "import torch; exit(0 if torch.cuda.is_available() else 'no CUDA device found')"
	$(BIN)/python -m pytest -n 4 --dist worksteal -q -m gpu; status=$$?; \
	$(BIN)/python benchmarks/overhead.py --device cuda --turns 7 lm lm-compiled lm-large && exit $$status

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.dev
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/per_op.py

# Real libraries, in an environment of their own. CI does not run this.
.venv-corpus/.done: pyproject.toml corpus/requirements.txt
	$(PYTHON) -m venv .venv-corpus
	.venv-corpus/bin/pip install --quiet -e . -r corpus/requirements.txt
	touch $@

corpus: .venv-corpus/.done
	.venv-corpus/bin/python corpus/run.py

docs: .venv/.dev
	$(BIN)/python scripts/write_codes_page.py
