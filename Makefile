PYTHON ?= python3
# `make test TORCH=2.11.0 PYTHON=python3.12` tests on that pair, in an environment of its own.
TORCH ?=
VENV ?= $(if $(TORCH),build/torch-$(TORCH)-$(notdir $(PYTHON)),.venv)
BIN := $(VENV)/bin
# Named after the other libraries, since CI installs fewer into the same environment than `make bench` needs.
INSTALLED := $(VENV)/.installed$(if $(ALSO),-$(firstword $(shell echo $(ALSO) | cksum)))
# The libraries that exports and models of other libraries are tested with. They need torchvision.
PEERS ?= sentence-transformers open-clip-torch torchcodec mteb litdata
NEWEST = TORCH=2.14.1 ALSO="torchvision==0.29.1 timm num2words $(PEERS)"

.PHONY: install demo test test-lowest test-newest lint drill bench speed bench-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check torch==$(or $(TORCH),2.13.0) $(ALSO)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]" $(PINS)
	@# Test oracles only; their own requirements would pull in torchvision.
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps dall-e==0.1 attrs pycocoevalcap==1.2
	touch $@

demo: install
	$(BIN)/metaloom demo

# Two workers have a core each.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal $(TESTS)

# The same tests, on the lowest version that pyproject.toml allows of each library.
test-lowest:
	$(MAKE) test VENV=build/lowest TORCH=2.10.0 PINS="$$(grep -oE '[A-Za-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | xargs)"

# With torchvision, which changes the classes that transformers picks, and lets captioners run.
test-newest:
	$(MAKE) test $(NEWEST)

drill: install
	$(BIN)/python -m benchmarks.drill

# Beside the peers, which need torchvision. `make bench PARTS=tars` runs one part.
bench:
	$(MAKE) speed $(NEWEST)

speed: install
	$(BIN)/python -m benchmarks.speed $(PARTS)

# It installs and downloads nothing: without our own environment, it takes the machine's.
bench-gpu:
	PYTHONPATH=src $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.speed \
		steps towers zero-shot --generated --device cuda --rounds 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
