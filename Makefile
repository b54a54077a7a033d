PYTHON ?= python3
BIN := .venv/bin
NEWEST := 0.36
OLDER := build/vllm-0.35 build/vllm-0.34
CONDA := build/conda-python
ROUTER := build/dynamo
MINIO := build/minio/bin/minio
AZURITE := build/azurite/node_modules/.bin/azurite-blob
PYTEST := pytest pytest-timeout pytest-xdist
ON_TWO_CORES := -n 2 --dist loadgroup --no-loadscope-reorder
# uv writes no bytecode, and without it each engine would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-fast gpu-test soak try-vllm

setup: .venv/.ready

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[engine,dev]' 'vllm==$(NEWEST).*'
	touch $@

# conda-forge's Python lacks calls that other builds have. Without micromamba, the usual one serves.
$(CONDA)/bin/python:
	if command -v micromamba; then \
		micromamba create --quiet --yes --prefix $(abspath $(CONDA)) -c conda-forge python=3.13; fi

build/vllm-0.35/.ready: .venv/.ready $(CONDA)/bin/python
	$(BIN)/uv venv --quiet --clear --python $$(ls $(CONDA)/bin/python || echo $(BIN)/python) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable '.[engine,remote]' \
		'vllm==0.35.*' $(PYTEST)
	touch $@

# This is the release that Ray's LLM libraries bring.
build/vllm-0.34/.ready: .venv/.ready
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --editable '.[engine,remote]' \
		'vllm==0.34.*' 'ray[llm]' $(PYTEST)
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

# A second kind of server for the soak. Without npm its tests are skipped, and say so.
$(AZURITE):
	if command -v npm; then \
		npm install --silent --no-audit --no-fund --ignore-scripts --prefix build/azurite azurite@3; fi

demo: setup
	$(BIN)/kvtier demo

# mypy cannot follow the editable install's folder mapping, so it reads the tree through a link.
build/typing/kvtier:
	mkdir -p $(@D) && ln -sfn ../.. $@

lint: setup | build/typing/kvtier
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

test: lint $(OLDER:=/.ready) $(ROUTER)/.ready $(MINIO)
	$(BIN)/pytest $(ON_TWO_CORES)
	for release in $(OLDER); do $$release/bin/pytest $(ON_TWO_CORES) -m every_release \
		$$(grep -rl --include='test_*.py' every_release tests --exclude-dir=contract) \
		tests/contract || exit; done

test-fast: lint
	$(BIN)/pytest $(ON_TWO_CORES) -m 'not slow and not soak'

# For example: make try-vllm VERSION=0.37
try-vllm: setup | build/typing/kvtier
	@test -n '$(VERSION)' || { echo 'Name a release: make try-vllm VERSION=0.37' >&2; exit 2; }
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python 'build/try-$(VERSION)'
	@$(BIN)/uv pip install --quiet --python 'build/try-$(VERSION)/bin/python' \
		--editable '.[ray,dev]' 'vllm==$(VERSION).*'
	@'build/try-$(VERSION)/bin/python' -m tests.contract

# For example: make gpu-test ARGS='--cpu copies soak'
gpu-test: setup
	$(BIN)/python -m tests.gpu $(ARGS)

# The simulation comes first, since its failures replay exactly and are the quickest to mend.
soak: setup $(OLDER:=/.ready) $(MINIO) $(AZURITE)
	$(BIN)/python -m tests.rig.soak --audit-every 50
	$(BIN)/uv pip install --python $(BIN)/python atheris
	$(BIN)/python -m tests.tiering.disk_fuzz -max_total_time=120
	$(BIN)/pytest $(ON_TWO_CORES) -m soak
