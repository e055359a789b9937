# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
PYTHONS ?= python3.11 python3.12 python3.13 python3.14
KILLS ?= 10000
# Tests spend much of their time waiting for other processes, so one more than the cores.
JOBS ?= $(shell expr $$(nproc) + 1)
# With EXTRA=lint, which has PyTorch too, one build serves the tests, the demo and the linters.
TEST_VENV := .venv-$(or $(EXTRA),test)
DEMO_VENV := .venv-$(or $(EXTRA),examples)
PYTEST := $(TEST_VENV)/bin/python -m pytest -n $(JOBS) --maxprocesses 8 --dist loadgroup --max-worker-restart 0
CORE := $(wildcard shmres/_core/*/*.pyx shmres/_core/*/*.pxd shmres/_core/*/*.h) setup.py pyproject.toml

.PHONY: demo test frameworks prove soak sanitize fuzz cross lint dist matrix bench clean
.SECONDARY:

demo: $(DEMO_VENV)/ready
	$(DEMO_VENV)/bin/python examples/train_classifier.py $(if $(DATA),"$(DATA)")

# The PyTorch tests are skipped unless it is installed, as by `make test TORCH=torch==2.13.0`.
test: $(TEST_VENV)/ready
	$(if $(TORCH),$(TEST_VENV)/bin/python -m pip install --quiet "$(TORCH)")
	$(PYTEST)

# The slow tests: kills inside repair, repairs broken on purpose, sizes past 4 GiB, and the models,
# which need spin. TESTS= names only some of them, here and for `sanitize`.
prove: $(TEST_VENV)/ready
	$(PYTEST) -m slow $(TESTS)

# Lightning, Accelerate and transformers, added to the tests' environment. It needs Fashion-MNIST.
frameworks: $(TEST_VENV)/frameworks
	$(PYTEST) -m frameworks tests/frameworks

# Not `.[frameworks]`, which would compile the core again.
$(TEST_VENV)/frameworks: $(TEST_VENV)/ready
	$(TEST_VENV)/bin/python -m pip install --quiet $$($(PYTHON) -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['frameworks'])")
	touch $@

soak: $(TEST_VENV)/ready
	cd tests && ../$(TEST_VENV)/bin/python -m soak --kills $(KILLS) $(if $(SEED),--seed $(SEED))

sanitize:
	.ci/sanitize $(PYTHON) $(TESTS)

# That many seconds for each of five targets.
SECONDS ?= 600
fuzz:
	.ci/fuzz $(PYTHON) $(SECONDS)

# For aarch64. `make cross TESTS=tests/test_contract` also runs those under qemu-user.
cross: $(TEST_VENV)/ready
	.ci/cross $(TEST_VENV)/bin/python $(TESTS)

lint: export PATH := $(CURDIR)/.venv-lint/bin:$(PATH)
lint: .venv-lint/ready
	ruff check .
	ruff format --check .
	cython-lint shmres/_core/*/*.pyx shmres/_core/*/*.pxd
	mypy --strict

dist:
	.ci/dist $(PYTHONS)

matrix: dist
	JOBS=$(JOBS) .ci/matrix $(PYTHONS)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run_all.py

# The stem names an extra in pyproject.toml.
.venv-%/ready: $(CORE)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@

clean:
	rm -rf .venv-* build dist *.egg-info shmres/_core/*/*.so
