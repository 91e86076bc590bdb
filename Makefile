# Targets set up their own virtual environment. `make test TORCH=2.11.0` uses another release, in its own.
PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := $(if $(filter $(DEFAULT_TORCH),$(TORCH)),.venv,.venv-torch-$(TORCH))
BIN := $(VENV)/bin
READY := $(VENV)/ready
# Packages are compiled as they are imported, which is far quicker than compiling them all.
export PYTHONDONTWRITEBYTECODE :=
export HF_HUB_DISABLE_TELEMETRY := 1
WORKERS := --numprocesses 2 --dist worksteal
PYTEST := $(BIN)/pytest $(WORKERS)
# test-gpu installs nothing, so that it runs where there is no network.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
# The demo and the benchmarks run CPU ranks, also on a machine with GPUs.
TORCHRUN := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1

.PHONY: demo test lint test-sweeps test-models test-fuzz test-compile test-examples test-browser test-hosts
.PHONY: test-install test-gpu test-sparse-models test-trainers test-all bench

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/apart torchao
	touch $@

demo: $(READY)
	$(BIN)/python examples/plan_llama3.py
	$(TORCHRUN) --nproc-per-node 4 examples/train_llama.py

test: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-all: $(READY)
	$(BIN)/pip install --quiet playwright sentence-transformers
	$(BIN)/python -m tests.all $(WORKERS) $(ONLY)

test-sweeps: $(READY)
	$(PYTEST) -m long tests/runtime tests/calls tests/sharding tests/auto_parallel tests/search tests/weights tests/accelerator tests/regions tests/formats \
		tests/capture/test_capture.py -k 'not compiled'

test-trainers: $(READY)
	$(BIN)/pip install --quiet sentence-transformers
	$(PYTEST) -m '' tests/trainer

test-gpu:
	$(GPU_PYTHON) -m tests.gpu

test-models: $(READY)
	$(PYTEST) -m '' tests/models tests/capture/test_repeated_layers.py --ignore tests/models/test_sparse_families.py

test-sparse-models: $(READY)
	$(BIN)/pytest -m '' tests/models/test_sparse_families.py

test-fuzz: $(READY)
	$(PYTEST) -m '' tests/test_random_models.py tests/test_random_loops.py

test-compile: $(READY)
	$(PYTEST) -m long tests/runtime -k compiled

test-browser: $(READY)
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -m '' tests/report/test_browser.py

test-hosts: $(READY)
	$(BIN)/pytest -m '' tests/test_hosts.py

test-install: $(READY)
	$(BIN)/pytest -m '' tests/test_install.py

test-examples: $(READY)
	$(BIN)/pytest -m long tests/test_examples.py tests/cli

# `make bench NAME=long-rows` runs benchmarks/long_rows.py. These run under torchrun, once for each number of ranks.
ON_TWO_RANKS := $(if $(BASELINE),,step) experts-step prediction trials families schedules saving trainer-step eager calls qlora
ON_FOUR_RANKS := memory experts-memory loading
WITH_A_BASELINE := step planning plans
BENCHMARKS := $(ON_TWO_RANKS) $(ON_FOUR_RANKS) $(WITH_A_BASELINE) long-rows reads grid published long-context experts trainer-logs
BENCHMARKS += trl-logs hybrid-planning sweep slow-links hybrid-sharding sizing overlap zero-bubble few-devices features
RANKS ?= $(if $(filter $(ON_TWO_RANKS),$(NAME)),2,$(if $(filter $(ON_FOUR_RANKS),$(NAME)),4,$(RANKS_$(NAME))))
RANKS_long-rows := 1 2 4
SCRIPT_schedules := schedules/compare.py
SCRIPT_step := $(if $(BASELINE),benchmarks/step_baseline.py)
SCRIPT = $(or $(SCRIPT_$(NAME)),benchmarks/$(subst -,_,$(NAME)).py)
ARGUMENTS = $(if $(RUNS),"$(RUNS)") $(if $(MODELS),"$(MODELS)") $(ONLY)

bench: export PYTHONPATH := $(CURDIR):benchmarks
bench: $(READY)
	$(if $(filter $(BENCHMARKS),$(NAME)),,$(error NAME must be one of: $(sort $(BENCHMARKS))))
	$(if $(BASELINE),$(if $(filter $(WITH_A_BASELINE),$(NAME)),,$(error Only these take a BASELINE: $(WITH_A_BASELINE))))
ifeq ($(strip $(RANKS)),)
	CUDA_VISIBLE_DEVICES= $(if $(filter reads,$(NAME)),OMP_NUM_THREADS=1) $(BIN)/python $(SCRIPT) $(ARGUMENTS)
else
	status=0; for ranks in $(RANKS); do \
		$(TORCHRUN) --nproc-per-node $$ranks $(SCRIPT) $(ARGUMENTS) || status=1; done; exit $$status
endif
