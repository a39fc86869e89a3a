PYTHON ?= python3
# For an accelerator: make install EXTRAS=cuda
EXTRAS ?=
BIN := .venv/bin
# Which parts of benchmark or gpu-check, and REHEARSE=1 for the latter at tiny sizes on the CPU.
PARTS ?=
REHEARSE ?=
CPP := $(wildcard $(addprefix jaxdiff/ops/cpu/*.,cc h inc))
CPP_FLAGS = -std=c++20 -isystem $(shell $(BIN)/python -c "import jaxlib; print(*jaxlib.__path__)")/include

.PHONY: install quickstart test test-fast lint docs sanitize benchmark plan-check gpu-wheels gpu-check

install: $(BIN)/python
	$(BIN)/python -m pip install -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch .venv/installed

quickstart: .venv/installed
	$(BIN)/python -m jaxdiff.main --config=configs/quickstart.py

# The tests start many processes, which without cached bytecode would each compile their imports.
test: .venv/test-installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# The mathematics, the samplers, the configs and the readers. None of these trains for long or downloads.
FAST := tests/diffusion tests/config tests/methods/test_arm.py tests/methods/test_two_step.py \
  $(addprefix tests/sampling/test_,$(addsuffix .py,confidence drafts jacobi verified)) \
  $(addprefix tests/data/test_,$(addsuffix .py,locations readers)) \
  tests/inference/test_conversations.py tests/export/test_swap.py

test-fast: .venv/test-installed
	PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(FAST)

lint: .venv/test-installed node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --no eslint jaxdiff/serving/page
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/clang-tidy --quiet $(filter %.cc,$(CPP)) -- $(CPP_FLAGS)

docs: .venv/test-installed
	$(BIN)/mkdocs build

# The kernels' tests, under GCC's address and undefined-behaviour sanitizers.
sanitize: .venv/test-installed
	mkdir -p build/sanitized
	g++ $(CPP_FLAGS) -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover -shared -fPIC \
	  $(filter %.cc,$(CPP)) -o build/sanitized/_jaxdiff_kernels.so
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	  $(BIN)/pytest -o pythonpath="build/sanitized . tests" --capture=sys tests/ops/test_cpu_kernels.py

benchmark: .venv/test-installed
	$(BIN)/python -m benchmarks.wide $(PARTS)

# Needs no GPU, but the cuda extra, which is too large for .ci/run.
plan-check: .venv/cuda-installed
	$(BIN)/python -m benchmarks.plans

# Before going to a machine without a network: what a stock JAX and PyTorch image lacks, all pure Python.
gpu-wheels:
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --dest wheels ml-collections jaxtyping wadler-lindig

# Uses .venv if there is one. Otherwise it puts the checkout and any wheels beside the machine's own packages,
# without a build, which would need tools that such a machine may lack.
gpu-check:
ifeq ($(wildcard .venv/installed),)
	rm -rf build/site && mkdir -p build/site
	cp -r jaxdiff benchmarks build/site
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel build/site; done
	cd build/site && PYTHONPATH=$$PWD $(PYTHON) -m benchmarks.gpu_check $(PARTS) $(if $(REHEARSE),--rehearse) --output ../../runs/gpu-check
else
	$(BIN)/python -m benchmarks.gpu_check $(PARTS) $(if $(REHEARSE),--rehearse)
endif

node_modules: package.json
	npm install --no-audit --no-fund
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg $(CPP)
	$(MAKE) install

.venv/cuda-installed: setup.cfg
	$(MAKE) install EXTRAS=cuda
	@touch $@

.venv/test-installed: setup.cfg $(CPP) | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[test]"
	@touch $@ .venv/installed
