# Each target makes .venv, with both detector back ends, if it is not there yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP ?= $(BIN)/pip
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

PEERS := .bench/peers/.installed

.PHONY: install demo test test-slow lint accuracy paper-table bench gpu-check waits

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/epic demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make accuracy DATA=path/to/data ARGS=--no-fusions
accuracy: $(INSTALLED)
	$(BIN)/python -m benchmarks.accuracy "$(or $(DATA),$(EPIC_TEST_DATA))" $(ARGS)

# For example: make paper-table CONFIG=path/to/epic.toml
paper-table: $(INSTALLED)
	$(BIN)/python -m benchmarks.paper_table "$(CONFIG)"

# For example: make bench ARGS='--video GOPR0001.MP4 --only detr'
bench: $(INSTALLED) $(PEERS)
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check

waits: $(INSTALLED)
	$(BIN)/python -m benchmarks.waits

$(PEERS): benchmarks/peers.txt | $(INSTALLED)
	$(BIN)/pip install --upgrade --no-deps --target $(@D) --requirement $<
	touch $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --editable '.[mmdet,dev]'
	.ci/headless-opencv $(BIN)/python
	touch $@
