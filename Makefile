PYTHON ?= python3
BIN := .venv/bin
LOOPBACK_ONLY := bwrap --dev-bind / / --unshare-net --die-with-parent
# Agent libraries send traces and check for updates by default.
QUIET_AGENTS := OPENAI_AGENTS_DISABLE_TRACING=1 PYDANTIC_AI_NO_VERSION_CHECK=1 \
    GRADIO_ANALYTICS_ENABLED=False FASTMCP_CHECK_FOR_UPDATES=off HF_HUB_OFFLINE=1

.PHONY: quickstart test test-all test-models test-ranks test-hub test-gpu test-megatron test-trl test-browser test-install test-servers test-agents test-vllm test-docs lint docs site bench bench-gpu gpu-kit

quickstart: .venv/.has-core
	$(BIN)/burnish train quickstart

# By default, idle OpenMP threads spin. On busy cores, that makes tests with two threads very slow.
test: .venv/.has-test
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2

# Every case of each matrix. The other targets run only each matrix's representatives.
test-all:
	PYTEST_ADDOPTS="--exhaustive $$PYTEST_ADDOPTS" $(MAKE) test test-models test-ranks test-megatron test-gpu

test-ranks: .venv/.has-test
	$(BIN)/pytest -m ranks -n 2

test-models: .venv/py312/.ready
	.venv/py312/bin/pytest -m models -n 2 tests/families

test-hub: .venv/.has-test
	$(BIN)/pytest -m hub tests/test_pretrained.py tests/test_packaging.py

test-gpu: .venv/.has-test-gpu
	$(BIN)/pytest -m gpu tests/gpu

test-megatron: .venv/py312/.ready
	.venv/py312/bin/pytest -m megatron -n 2 tests/backends tests/manual/test_megatron.py

test-trl: .venv/.has-test-trl
	$(BIN)/pytest -m trl tests/test_trl.py tests/chat

test-browser: .venv/.has-test
	$(LOOPBACK_ONLY) $(BIN)/pytest -m browser tests/report

test-docs: site .venv/.has-test-agents .venv/.has-test-trl
	$(QUIET_AGENTS) $(LOOPBACK_ONLY) $(BIN)/pytest -m docs -n 2 --dist loadgroup tests/manual tests/test_docs.py $(ARGS)

test-install: .venv/.has-test
	$(BIN)/pytest -m install tests/test_packaging.py

# Needs root, and the programs that .ci/run installs. Bubblewrap leaves it no way out of the machine.
test-servers: .venv/.has-test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(LOOPBACK_ONLY) $(BIN)/pytest -m server $(ARGS)

test-agents: .venv/.has-test-agents
	$(QUIET_AGENTS) $(LOOPBACK_ONLY) $(BIN)/pytest -m agents $(ARGS)

# VLLM is the `vllm` program of an environment of its own, in a build that runs on a CPU.
test-vllm: .venv/.has-test
	VLLM="$(or $(VLLM),$(error Give VLLM=path/to/bin/vllm))" $(LOOPBACK_ONLY) $(BIN)/pytest -m vllm -s

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-core
	$(BIN)/python docs/config_reference.py > docs/reference/config.md.new
	mv docs/reference/config.md.new docs/reference/config.md

# Writes build/site. A broken link or anchor, or a page that is not in the navigation, fails it.
site: .venv/.has-docs
	$(BIN)/mkdocs build

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-gpu: .venv/.has-test .venv/.has-bench
	status=0; for stage in correctness speed resume; do \
	    $(BIN)/python -m benchmarks.gpu $$stage $(ARGS) || status=1; done; exit $$status

gpu-kit: .venv/.has-test
	$(BIN)/python -m benchmarks.gpu_kit $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Megatron needs Python 3.12, and most image processors need torchvision. conda-forge has both, with
# a build of torch without CUDA's gigabytes.
.venv/py312/bin/python:
	if command -v micromamba; then \
	    micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/py312" --channel conda-forge \
	        python=3.12 pip "torchvision=*=cpu*" "pytorch-cpu=$$(sed -n 's/^torch==//p' constraints.txt)"; \
	else python3.12 -m venv .venv/py312; fi

.venv/py312/.ready: pyproject.toml constraints.txt | .venv/py312/bin/python
	.venv/py312/bin/python -m pip install -c constraints.txt -e '.[test-megatron,vision]'
	touch $@

# One stamp for each extra of pyproject.toml; `core` is the package alone.
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.$(if $(filter core,$*),,[$*])'
	touch $@
