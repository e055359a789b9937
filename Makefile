# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
CORE := $(wildcard shmres/_core/*.pyx shmres/_core/*.pxd shmres/_core/*.h) setup.py pyproject.toml

.PHONY: demo test lint bench clean
.SECONDARY:

demo: .venv-examples/ready
	.venv-examples/bin/python examples/train_classifier.py $(if $(DATA),"$(DATA)")

# The PyTorch tests are skipped unless it is installed, as by `make test TORCH=torch==2.13.0`.
test: .venv-test/ready
	$(if $(TORCH),.venv-test/bin/python -m pip install --quiet "$(TORCH)")
	.venv-test/bin/python -m pytest

lint: export PATH := $(CURDIR)/.venv-lint/bin:$(PATH)
lint: .venv-lint/ready
	ruff check .
	ruff format --check .
	cython-lint shmres/_core/*.pyx shmres/_core/*.pxd
	mypy --strict

bench: .venv-bench/ready
	set -e; for script in benchmarks/bench_*.py; do .venv-bench/bin/python $$script; done

# The stem names an extra in pyproject.toml.
.venv-%/ready: $(CORE)
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@

clean:
	rm -rf .venv-* build dist *.egg-info shmres/_core/*.so
