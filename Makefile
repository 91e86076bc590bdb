# Targets set up their own virtual environment. `make test TORCH=2.11.0` uses another release, in its own.
PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := $(if $(filter $(DEFAULT_TORCH),$(TORCH)),.venv,.venv-torch-$(TORCH))
BIN := $(VENV)/bin
READY := $(VENV)/ready
WITH_TRL := $(VENV)/with-trl
# Packages are compiled as they are imported, which is far quicker than compiling them all.
export PYTHONDONTWRITEBYTECODE :=
export HF_HUB_DISABLE_TELEMETRY := 1
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# test-gpu installs nothing, so that it runs where there is no network.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
# The demo and the benchmarks run CPU ranks, also on a machine with GPUs.
TORCHRUN := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1

.PHONY: demo test lint test-sweeps test-models test-fuzz test-compile test-examples test-browser test-hosts
.PHONY: test-install test-gpu test-sparse-models test-trainers
.PHONY: bench-planning bench-published bench-grid bench-step bench-prediction bench-memory bench-families
.PHONY: bench-schedules bench-loading bench-reads bench-trials bench-long-rows bench-long-context
.PHONY: bench-experts bench-experts-step bench-experts-memory bench-saving bench-trainer-logs bench-trainer-step

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) --editable '.[dev]'
	touch $@

$(WITH_TRL): $(READY)
	$(BIN)/pip install --quiet --no-compile --editable '.[trl]'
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

test-sweeps: $(READY)
	$(PYTEST) -m long tests/runtime tests/auto_parallel tests/search tests/weights tests/accelerator tests/regions tests/formats \
		tests/capture/test_capture.py -k 'not compiled'

test-trainers: $(WITH_TRL)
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

test-examples: $(WITH_TRL)
	$(BIN)/pytest -m long tests/test_examples.py tests/cli

bench-planning: $(READY)
	$(BIN)/pip install --quiet 'pulp>=3.3.1,<4'  # for the commit that it compares with
	$(BIN)/python benchmarks/planning.py $(BASELINE)

bench-step: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/step.py $(ONLY)

bench-reads: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/reads.py

bench-published: $(READY)
	$(BIN)/python benchmarks/published.py "$(RUNS)"

bench-long-context: $(READY)
	$(BIN)/python benchmarks/long_context.py "$(RUNS)" "$(MODELS)"

bench-experts: $(READY)
	$(BIN)/python benchmarks/experts.py "$(RUNS)" "$(MODELS)" $(ONLY)

bench-experts-step: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/experts_step.py

bench-experts-memory: $(READY)
	$(TORCHRUN) --nproc-per-node 4 benchmarks/experts_memory.py

bench-long-rows: $(READY)
	status=0; for ranks in $(or $(RANKS),1 2 4); do \
		$(TORCHRUN) --nproc-per-node $$ranks benchmarks/long_rows.py || status=1; done; exit $$status

bench-grid: $(READY)
	$(BIN)/python benchmarks/grid.py

bench-prediction: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/prediction.py

bench-trials: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/trials.py

bench-memory: $(READY)
	$(TORCHRUN) --nproc-per-node 4 benchmarks/memory.py

bench-families: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/families.py

bench-schedules: $(READY)
	PYTHONPATH=benchmarks $(TORCHRUN) --nproc-per-node $(or $(RANKS),2) schedules/compare.py

bench-saving: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/saving.py

bench-trainer-logs: $(WITH_TRL)
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/trainer_logs.py $(ONLY)

bench-trainer-step: $(READY)
	$(TORCHRUN) --nproc-per-node 2 benchmarks/trainer_step.py

bench-loading: $(READY)
	$(TORCHRUN) --nproc-per-node 4 benchmarks/loading.py
