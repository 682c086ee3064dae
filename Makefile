PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
LLAMA_SERVER ?= llama-server
RESULTS ?= build/comparison.json
CHART ?= docs/comparison.svg

BIN := .venv/bin
# Many tests wait on other processes, so even two cores keep three workers busy. Each takes a third
# of the tests in order, which keeps a folder's shared servers in one worker, and then helps the others.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
SIDE_BY_SIDE := --jobs 2 --silent --no-print-directory
KERNEL_SOURCES := $(shell find engine_core/backends -name '*.cpp' -o -name '*.h')

# The tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-light run test test-quick test-triton test-gpu test-ray soak lint format
.PHONY: bench bench-gpu clean

# Everything: torch, the test tools, and the kernels of every instruction set.
install:
	@$(MAKE) $(SIDE_BY_SIDE) .venv/made-dev-packages .venv/made-all-kernels

# Only what this machine needs to run a model on its CPU.
install-light:
	@$(MAKE) $(SIDE_BY_SIDE) .venv/made-packages .venv/made-native-kernels

# Each of these empty files records when a step was done. A larger step also does the smaller one.
.venv/made-venv:
	echo "Making .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --upgrade setuptools
	touch $@

.venv/made-packages: pyproject.toml setup.py constraints.txt | .venv/made-venv
	echo "Installing packages"
	ENGINE_CORE_KERNELS=none $(PIP) --no-build-isolation --editable .
	touch $@

# pip would compile to bytecode on one core. Some packages have files for a later Python, which fail.
.venv/made-dev-packages: pyproject.toml setup.py constraints.txt | .venv/made-venv
	echo "Installing packages, with torch and the test tools"
	ENGINE_CORE_KERNELS=none $(PIP) --no-build-isolation --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@ .venv/made-packages

.venv/made-%-kernels: setup.py $(KERNEL_SOURCES) | .venv/made-venv
	echo "Building the CPU kernels ($*)"
	ENGINE_CORE_KERNELS=$* $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@ .venv/made-native-kernels

run: install-light
	$(BIN)/engine-core generate --model $(MODEL) --temperature 0 "$(PROMPT)"

test: install
	$(PYTEST)

# One case of each test that needs no process of its own and no real model: see tests/quick.py.
test-quick: install
	$(PYTEST) --numprocesses 2 --quick

# The cuda backend in Triton's interpreter and compiler, with the cases that `make test` leaves out.
test-triton: install
	ENGINE_CORE_TEST_EXHAUSTIVE=1 $(PYTEST) --timeout 900 tests/backends/cuda

# Compiling takes most of the time. An interrupt at the limit still gets pytest's summary.
test-gpu: install
	ENGINE_CORE_TEST_GPU=1 HF_HUB_OFFLINE=1 timeout --foreground --signal INT --kill-after 20 570 \
		$(PYTEST) --numprocesses logical --maxprocesses 12 --dist load --maxschedchunk 1 \
		--verbose --timeout 540 tests/backends/cuda

# It needs Ray, and starts it only in a network namespace of its own: see docs/cluster.md.
test-ray: install
	unshare --map-root-user --net $(BIN)/python -m tests.client.launch.real_ray

soak: install
	$(BIN)/python -m tests.chaos.cores --requests 5000 --faults 102
	$(BIN)/python -m tests.chaos.server --requests 20000 --faults 408
	$(BIN)/python -m tests.chaos.server --requests 2000 --faults 48 --take-turns

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# It needs llama.cpp and the model's GGUF files, and TEXT for the chart: see docs/bench.md.
bench: MODEL = HuggingFaceTB/SmolLM2-360M-Instruct
bench: install
	$(BIN)/python -m scripts.peers.race --model "$(MODEL)" --gguf "$(GGUF)" $(if $(TEXT),--text "$(TEXT)") \
		--llama-server "$(LLAMA_SERVER)" --output "$(RESULTS)" $(BENCH_FLAGS)
	$(if $(TEXT),$(BIN)/python -m scripts.peers.plot --model "$(MODEL)" "$(RESULTS)" "$(CHART)")

bench-gpu: install
	$(BIN)/python -m scripts.bench.gpu $(BENCH_FLAGS)

clean:
	rm -rf .venv build dist *.egg-info
	find engine_core -name '*.so' -delete
