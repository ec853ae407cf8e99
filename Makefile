# Each target sets up what it needs in .venv. To use the packages of another interpreter as they are,
# with nothing installed or downloaded, name it: make gpu-check PY=python3
PYTHON ?= python3
PY ?= .venv/bin/python
READY := $(if $(filter .venv/bin/python,$(PY)),.venv/.ready)
PEERS := $(if $(READY),.venv/.peers)
SEAWEEDFS := $(if $(READY),seaweedfs)
SOURCES := $(if $(READY),.venv/sources/.ready)
TORCHRUN = $(PY) -m torch.distributed.run --standalone --nproc-per-node
WORLDS ?= 1 2 3 4 8
export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels
# Many containers set this, and every rank of every launch would then compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: seaweedfs example test test-all test-quick sweep check-package lint format docs gpu-check bench

# Two ranks; but one where there is one GPU and ARGS names no layout. A GPU gets a batch that can fill it.
example: GPUS = $(shell $(PY) -c "import torch; print(torch.cuda.device_count())")
example: RANKS = $(if $(filter --tp% --pp%,$(ARGS)),2,$(if $(filter 1,$(GPUS)),1,2))
example: $(READY)
	$(TORCHRUN) $(RANKS) examples/finetune.py $(if $(filter --pp%,$(ARGS)),,--tp $(RANKS)) \
	  $(if $(filter 0,$(GPUS)),,--batch 16 --length 1024) $(ARGS)

# One launch for each world size; a failure at one size does not stop the others. A whole run ends by checking
# that it has executed the lines that only a GPU takes.
test: WHOLE = $(if $(ARGS)$(filter-out $(WORLDS),1 2),,yes)
test: $(READY) $(SOURCES) $(SEAWEEDFS)
	@$(if $(WHOLE),export GPU_LINES=$$(mktemp -d);) failed=0; for world in $(WORLDS); do \
	  echo "World size $$world"; \
	  if [ $$world = 1 ]; then OMP_NUM_THREADS=1 $(PY) -m pytest -q -n 2 --dist loadgroup $(ARGS); \
	  else OMP_NUM_THREADS=1 $(TORCHRUN) $$world -m pytest -q $(ARGS); fi || failed=1; \
	done; $(if $(WHOLE),$(PY) -m tests.gpu_route.lines || failed=1; rm -r $$GPU_LINES;) exit $$failed

test-all:
	TESTS=all $(MAKE) test

# Each package's main file, in one process and on two ranks, and then the sweep's usual seeds on two.
QUICK := $(addprefix tests/,$(addsuffix .py, \
  attention/test_arguments backends/test_fp8_recipes base/test_initialization comm/test_collectives \
  context_parallel/test_split_attention data/test_loader data/test_released data_parallel/test_training \
  dist_checkpointing/test_models dist_checkpointing/test_released_jobs gpu_route/test_edges kernels/test_options \
  lora/test_peft metrics/test_metrics models/test_decoder models/test_every_family models/test_generation \
  moe/test_dispatcher package/test_surface pipeline_parallel/test_executor tensor_parallel/test_linear \
  tensor_parallel/test_vocabulary together/test_sweep transformer/test_attention))
test-quick:
	SWEEP_WORLD=2 $(MAKE) test WORLDS="1 2" ARGS="$(QUICK) $(ARGS)"

# SEEDS is a count, or a range such as 17:18.
SEEDS ?= 200
sweep: $(READY)
	SWEEP_SEEDS=$(SEEDS) OMP_NUM_THREADS=1 $(TORCHRUN) 8 -m pytest -v tests/together $(ARGS)

check-package:
	PYTHON=$(PYTHON) .ci/package

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports_command as main; main()"

format: $(READY)
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .

docs: $(READY)
	$(PY) -m mkdocs build --strict

.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Needs Python 3.11+: set PYTHON=')"
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# The benchmarks' peers. Their own requirements would replace torch, and they run without them.
.venv/.peers: .venv/.ready benchmarks/peers.txt
	$(PY) -m pip install -q --no-deps -r benchmarks/peers.txt
	touch $@

# Source that the tests read and never import: these packages do not run without CUDA.
.venv/sources/.ready: .venv/.ready
	rm -rf $(@D)
	$(PY) -m pip install -q --no-deps --no-compile --only-binary :all: --target $(@D) -c constraints.txt transformer-engine fla-core
	touch $@

# A real S3 server, for the tests of object storage. They are skipped where it can't be installed.
seaweedfs: $(READY)
	@test -x .venv/seaweedfs/bin/weed \
	  || micromamba create -q -y -p $(CURDIR)/.venv/seaweedfs --override-channels -c conda-forge seaweedfs=4.18 \
	  || echo "SeaweedFS could not be installed with micromamba, so the tests on S3 will be skipped."

include benchmarks/targets.mk
