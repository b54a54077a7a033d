PYTHON ?= python3
BIN := .venv/bin
OLDER := build/vllm-0.34
ROUTER := build/dynamo
MINIO := build/minio/bin/minio
ON_TWO_CORES := -n 2 --dist loadgroup --no-loadscope-reorder
# uv writes no bytecode, and without it each engine would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-fast gpu-test soak

setup: .venv/.ready

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[engine,dev]'
	touch $@

# The older of the two supported releases, as Ray's LLM libraries bring it.
$(OLDER)/.ready: .venv/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDER)
	$(BIN)/uv pip install --quiet --python $(OLDER)/bin/python --editable '.[engine,remote]' \
		'vllm==0.34.*' 'ray[llm]' pytest pytest-timeout pytest-xdist
	touch $@

# Dynamo's router alone. Its dependencies would bring in yet another vLLM.
$(ROUTER)/.ready: .venv/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(ROUTER)
	$(BIN)/uv pip install --quiet --python $(ROUTER)/bin/python --no-deps ai-dynamo-runtime==1.6.1
	$(BIN)/uv pip install --quiet --python $(ROUTER)/bin/python 'pydantic<=2.13.5' uvloop
	touch $@

# An S3 server for the remote tier's tests. Without micromamba they use a folder, and say so.
$(MINIO):
	if command -v micromamba; then \
		micromamba create --quiet --yes --prefix $(abspath build/minio) -c conda-forge minio-server; fi

demo: setup
	$(BIN)/kvtier demo

# mypy cannot follow the editable install's folder mapping, so it reads the tree through a link.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../.. build/typing/kvtier
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

test: lint $(OLDER)/.ready $(ROUTER)/.ready $(MINIO)
	$(BIN)/pytest $(ON_TWO_CORES)
	$(OLDER)/bin/pytest $(ON_TWO_CORES) -m every_release tests/cli tests/connector tests/rig

test-fast: lint
	$(BIN)/pytest $(ON_TWO_CORES) -m 'not slow and not soak'

# For example: make gpu-test ARGS='--cpu copies soak'
gpu-test: setup
	$(BIN)/python -m tests.gpu $(ARGS)

soak: setup $(OLDER)/.ready $(MINIO)
	$(BIN)/python -m tests.rig.soak --audit-every 50
	$(BIN)/pytest -m soak
	$(BIN)/uv pip install --python $(BIN)/python atheris
	$(BIN)/python -m tests.tiering.disk_fuzz -max_total_time=120
