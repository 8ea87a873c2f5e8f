PYTHON ?= $(if $(shell command -v python3.14),python3.14,python3)
VENV ?= .venv
# Extra arguments for pip, such as PIP_ARGS="torch==2.14.1 torchvision==0.29.1".
PIP_ARGS ?=
PYTEST_ARGS ?= -n auto --maxprocesses 4

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)
export PATH := $(if $(filter /%,$(BIN)),,$(CURDIR)/)$(BIN):$(PATH)

.PHONY: demo test lint benchmark install

demo: $(VENV)/.installed
	"$(BIN)/fapr" demo

# One thread a process, since the processes already fill the cores.
test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 "$(BIN)/pytest" $(PYTEST_ARGS)

lint: $(VENV)/.installed-test
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

benchmark: $(VENV)/.installed-benchmark
	"$(BIN)/pytest" benchmarks --benchmark-autosave

install: $(VENV)/.installed

$(BIN)/pip:
	$(PYTHON) -m venv "$(VENV)"

# Each set of extras holds the one before, so it stamps that too. A changed C++ file rebuilds the extensions.
$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	"$(BIN)/pip" install $(PIP_ARGS) --editable .
	touch "$@"

$(VENV)/.installed-test: $(BUILD_INPUTS) | $(BIN)/pip
	FAPR_REQUIRE_BUILD=1 "$(BIN)/pip" install $(PIP_ARGS) --editable ".[test]"
	touch "$(VENV)/.installed" "$@"

$(VENV)/.installed-benchmark: $(BUILD_INPUTS) | $(BIN)/pip
	FAPR_REQUIRE_BUILD=1 "$(BIN)/pip" install $(PIP_ARGS) --editable ".[benchmark]"
	touch "$(VENV)/.installed" "$(VENV)/.installed-test" "$@"
