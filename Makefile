PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# cuda12 or cuda13 to suit the driver; empty without one.
CUDA ?= $(shell $(PYTHON) tools/cuda_extra.py)
CUDA := $(CUDA)
# Tests that time a GPU must have it to themselves.
WORKERS ?= $(if $(CUDA),0,auto)
PYTEST = $(BIN)/pytest -n $(WORKERS) --dist worksteal
# Many images set this, and each of the tests' hundreds of processes would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

comma := ,
# A stamp for each set of extras, so that nothing is installed twice and a new driver is noticed.
stamp = $(VENV)/installed+$(subst $() ,+,$(strip $(1)))
RUN_STAMP := $(call stamp,$(CUDA))
LAB_STAMP := $(call stamp,lab $(CUDA))
TEST_STAMP := $(call stamp,test $(or $(CUDA),nvrtc))

.PHONY: run lab test lint unit notebooks thorough hosts sanitize sm75

run: $(RUN_STAMP)
	$(BIN)/gpunb run parameters/quick.yaml

lab: $(LAB_STAMP)
	$(BIN)/jupyter lab start.ipynb

# mypy uses one core, and the slowest notebook another.
test: $(TEST_STAMP)
	$(MAKE) -j2 lint notebooks
	$(MAKE) unit

lint: $(TEST_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: $(TEST_STAMP)
	$(PYTEST) -m 'not (hosts or install or thorough)'

# nbval cannot set parameters, so it runs copies into which papermill has put the small presets.
notebooks: $(TEST_STAMP)
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	for name in $(basename $(notdir $(wildcard notebooks/*.ipynb))); do \
		preset=$$(find parameters -path "parameters/$$name/small.yaml"); \
		$(BIN)/papermill --prepare-only --log-level ERROR $${preset:+-f $$preset} \
			notebooks/$$name.ipynb "$$scratch/$$name.ipynb"; \
	done; \
	GPUNB_RUNS="$$scratch/runs" GPUNB_RAISE_FAULTS=1 \
		$(BIN)/pytest -q -n $(WORKERS) --dist loadscope --nbval-lax --nbval-current-env "$$scratch"

thorough: $(TEST_STAMP)
	$(PYTEST) -m 'install or thorough'

hosts: $(TEST_STAMP)
	$(PYTEST) -m hosts

sanitize: $(TEST_STAMP)
	tools/sanitize.sh $(BIN)/python

sm75: $(TEST_STAMP)
	$(BIN)/pytest --sm75 -m gpu tests/cuda tests/timing \
		tests/experiments/retrieval tests/experiments/boosting

$(BIN)/python:
	$(PYTHON) tools/cuda_extra.py
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(RUN_STAMP) $(LAB_STAMP) $(TEST_STAMP): extras = $(subst +,$(comma),$(@:$(VENV)/installed+%=%))
$(RUN_STAMP) $(LAB_STAMP) $(TEST_STAMP): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(extras),[$(extras)])'
	touch $@
