# Each target sets up what it needs, in .venv. Python 3.11 or newer is the one requirement.

PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
TORCH_PYTHON ?= python3.11
TUNIX_PYTHON ?= python3.12
VENV ?= .venv
TORCH_VENV ?= .venv-torch
TUNIX_VENV ?= .venv-tunix
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check
OFFLINE := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) \
	sh -c 'ip link set lo up && exec "$$@"' sh env PYTHONPATH=$(abspath $(VENV))/libtpu:$(abspath $(VENV))/gem:$(abspath $(VENV))/cuda
PYTEST := $(BIN)/pytest -q -rsfE --strict-markers
WORKERS := -n auto --maxprocesses 4 --dist worksteal
# Only its own tier collects that folder, whose imports are slow.
UNIT := --ignore tests/integration

.PHONY: demo test test-quick test-slow test-learning test-long test-integration test-gpu parity bytecode
.PHONY: lint format reference bench compare fits soak fuzz

demo: $(VENV)/installed
	$(BIN)/jaxrl4llm train quickstart $(ARGS)

# Side by side, since mypy uses one core.
test: $(VENV)/installed-dev
	@$(MAKE) --no-print-directory -j 2 lint test-quick

test-quick test-slow test-learning: test-%: bytecode
	$(PYTEST) $(WORKERS) $(UNIT) -m $*

# Both in one session, where they share what is traced.
test-long: bytecode
	$(PYTEST) $(WORKERS) $(UNIT) -m 'slow or learning'

# Other processes, servers and packages. None may reach a network.
test-integration: bytecode
	@$(MAKE) --no-print-directory -j 3 $(addprefix $(VENV)/,installed-jetstream cuda gem tokenizers-0 agents/installed)
	@$(MAKE) --no-print-directory $(VENV)/libtpu || echo 'WARNING: libtpu did not install, so its tests are skipped.'
	$(OFFLINE) $(PYTEST) $(WORKERS) -m integration tests/integration
	PYTHONPATH=$(VENV)/tokenizers-0 $(PYTEST) tests/models/test_tokenizer.py

# It needs a GPU and the extra `cuda`. A GPU compiles slowly, so these are the tests that it bears on.
test-gpu: bytecode
	TEST_PLATFORM=cuda $(PYTEST) -n auto --maxprocesses 8 --dist worksteal -m 'quick or slow' \
	tests/learner/test_sixteen_bits.py tests/learner/test_float16.py tests/learner/test_lora.py \
	tests/models/test_frozen.py tests/models/test_quantization.py tests/models/test_rounding.py \
	tests/rollout/test_routes.py tests/rollout/test_sampler.py tests/training/test_memory.py

parity: $(VENV)/installed-dev $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/python -m tests.reference.with_families
	$(BIN)/python -m tests.reference.parity $(TORCH_VENV)/bin/python $(ARGS)
ifeq ($(ARGS),)
	$(PYTEST) $(UNIT) -m parity
	$(BIN)/python -m tests.reference.functional_parity $(TORCH_VENV)/bin/python
	$(BIN)/python -m tests.reference.templates $(TORCH_VENV)/bin/python
	$(BIN)/python -m tests.reference.read_back $(TORCH_VENV)/bin/python
	$(BIN)/python -m tests.reference.constrained $(TORCH_VENV)/bin/python
endif

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
bytecode: $(VENV)/installed-dev
	@$(BIN)/python -m compileall -q jaxrl4llm models rollout sharding

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: $(VENV)/installed-dev
	JAX_PLATFORMS=cpu $(BIN)/python -m tests.surface

bench: $(VENV)/installed $(TORCH_VENV)/installed $(TUNIX_VENV)/installed
	$(BIN)/python -m benchmarks.speed $(ARGS) --data '$(DATA)' \
		--trl $(TORCH_VENV)/bin/python --tunix $(TUNIX_VENV)/bin/python

soak: $(VENV)/installed-dev
	JAX_PLATFORMS=cpu $(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV)/installed-dev
	FUZZ_CASES=5000 $(BIN)/pytest -q -n auto tests/project/test_fuzzing.py

compare: $(VENV)/installed-dev
	$(BIN)/python -m experiments.compare $(ARGS)

fits: $(VENV)/installed $(VENV)/cuda
	@$(MAKE) --no-print-directory $(VENV)/libtpu || echo 'WARNING: libtpu did not install, so only GPUs work.'
	$(OFFLINE) $(BIN)/python -m benchmarks.fits $(ARGS)

$(VENV)/installed: pyproject.toml
	@test -n '$(PYTHON)' || { echo 'Python 3.11 or newer is needed; install it or set PYTHON=.'; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) -e .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python $(PIP) -e '.[dev]'
	@touch $@

# It brings TensorFlow, of which the tests import too little to be worth compiling it all.
$(VENV)/installed-jetstream: $(VENV)/installed-dev
	$(BIN)/python $(PIP) --no-compile -e '.[jetstream]'
	@touch $@

# Off the path, since JAX would load it in every process, and it would look for a cloud machine.
$(VENV)/libtpu: | $(VENV)/installed
	$(BIN)/python $(PIP) --no-deps --target $@ "$$($(BIN)/python -c 'import importlib.metadata as m; \
	print(next(r.partition(";")[0] for r in m.requires("jax") if r.startswith("libtpu")))')"

# Only the GPU compiler, which is a tenth of the extra `cuda`. Off the path, like libtpu.
$(VENV)/cuda: | $(VENV)/installed
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && $(BIN)/python $(PIP) \
	--no-deps --target $@ jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12

# Off the path and alone, since it pins an older reasoning-gym and refuses Python after 3.12.0.
$(VENV)/gem: | $(VENV)/installed
	$(BIN)/python $(PIP) --no-deps --ignore-requires-python --target $@ gem-llm==0.1.0

# The tokenizers library changed its API at 1.0, and users who have transformers get the older one.
$(VENV)/tokenizers-0: | $(VENV)/installed
	$(BIN)/python $(PIP) --no-deps --target $@ 'tokenizers<1'

# Agent frameworks and OpenEnv, whose requirements conflict with ours. uv installs their 140 packages
# in seconds, and leaves the few modules that are used to be compiled when they are imported.
$(VENV)/agents/installed: notebooks/agents/requirements.txt | $(VENV)/uv
	$(BIN)/python -m venv --without-pip $(@D)
	$(VENV)/uv/bin/uv pip install --quiet --no-cache --python $(@D)/bin/python -r $< openenv==0.10.0
	@touch $@

$(VENV)/uv: | $(VENV)/installed
	$(BIN)/python $(PIP) --no-deps --target $@ uv

$(TORCH_VENV)/installed:
	$(TORCH_PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python $(PIP) torch==2.13.0
	$(TORCH_VENV)/bin/python $(PIP) peft pillow transformers trl==1.20.0
	@touch $@

$(TUNIX_VENV)/installed:
	$(TUNIX_PYTHON) -m venv $(TUNIX_VENV)
	$(TUNIX_VENV)/bin/python $(PIP) google-tunix==0.1.8
	@touch $@
