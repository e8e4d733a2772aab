PYTHON ?= python3
BIN := .venv/bin
METADATA := pyproject.toml $(wildcard plugins/*/pyproject.toml requirements/*.txt)

.PHONY: demo test test-gpu bench bench-networks bench-cpu gpu-site

demo: .venv/demo.installed
	$(BIN)/python examples/spoken_digits.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 16

bench-cpu: .venv/demo.installed
	$(BIN)/python -m pip install -q --no-deps -r requirements/peers.txt
	$(BIN)/python benchmarks/lif_cpu.py

.venv/%.installed: $(METADATA)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c requirements/constraints.txt -r requirements/$*.txt
	$(BIN)/python -m pip install --no-deps -r requirements/data.txt
	touch $@

# The GPU targets use $(PYTHON) as it is, with its own CUDA torch, CuPy, numba-cuda and test
# tools. They install only into build/site, and need no network once wheels/ exists.
ON_GPU := PYTHONPATH=$(CURDIR)/build/site $(PYTHON)
# numba-cuda needs that NumPy.
CARRIED := -r requirements/data.txt -r requirements/peers.txt "numpy<2.5"
OLD_PEER := spikingjelly==0.0.0.0.14
INSTALL := $(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --find-links wheels

test-gpu: gpu-site
	$(ON_GPU) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(ON_GPU) -m pytest -n auto --maxprocesses 16

bench: gpu-site
	$(INSTALL) --upgrade --target build/spikingjelly-0.0.0.0.14 $(OLD_PEER)
	$(ON_GPU) benchmarks/gpu.py $(BENCH_OPTIONS)

bench-networks: gpu-site
	$(ON_GPU) benchmarks/networks.py $(BENCH_OPTIONS)

gpu-site: | wheels
	rm -rf build/site build/lib plugins/*/build
	$(INSTALL) --target build/site . $(addprefix ./,$(wildcard plugins/*)) $(CARRIED)

# SpikingJelly's faster kernels are only built from source, with nvcc.
wheels:
	SJ_BUILD_NATIVE_CUDA=1 $(PYTHON) -m pip wheel --no-deps --no-build-isolation \
		--no-binary spikingjelly -w build/wheels $(CARRIED)
	$(PYTHON) -m pip download --no-deps -d build/wheels $(OLD_PEER)
	mv build/wheels wheels
