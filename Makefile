PYTHON ?= python3
# The torch that the tests ran with. The project itself accepts a range: `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
PYTEST_FLAGS ?=

BIN := .venv/bin

.PHONY: demo test lint minimum

demo: .venv/installed
	$(BIN)/follmer demo

# One thread in each of two workers is quicker than two that share the cores. A file stays in one worker, so that its
# shared fits are made once.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The main job at the oldest versions that pyproject.toml allows, in a temporary environment of about 5 GB.
minimum:
	env=$$(mktemp -d) && trap 'rm -rf "$$env"' EXIT && $(PYTHON) -m venv $$env && $$env/bin/pip install -q uv && \
	$$env/bin/uv pip install -q --no-cache --python $$env --resolution lowest-direct -r pyproject.toml --extra onnx && \
	PYTHONPATH=$(CURDIR) $$env/bin/python .ci/minimum.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' -e '.[dev]'
	touch $@ .venv/installed
