# A thin front for the presets in CMakePresets.json.
#   make              builds build/bin/pipeshard, the library, and with a toolkit the CUDA back end
#   make everything   installs missing packages and PyTorch, and builds the Python package and tests too
#   make test         does that, and runs the tests
#   make zoo          the same, but trains every model and habit of tests/python/zoo on every layout
#   make fuzz         installs missing packages, and runs each fuzzer for FUZZ_SECONDS
#   make demo         installs missing packages, builds the program and trains a small GPT
#   make wheel        builds the Python package's wheels in dist/, with micromamba or conda
#   make package      packs a .deb and a .tar.gz in build/
#   make gpu-bundle   packs build/pipeshard-gpu.tar.xz, which checks a machine with a GPU and PYTHON

PRESET ?= default
# nproc would obey these two variables, which are meant for OpenMP programs.
JOBS ?= $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
FUZZ_SECONDS ?= 600
PYTHON ?= python3
VENV = $(CURDIR)/.cache/test-venv

.PHONY: product program everything test zoo fuzz demo wheel package gpu-bundle clean
.NOTPARALLEL:

product program:
	cmake --preset $(PRESET) --log-level=WARNING
	cmake --build --preset $@ --parallel $(JOBS)

everything:
	scripts/install_packages.sh test
	scripts/install_venv.sh $(VENV) tests/requirements.txt
	cmake --preset $(PRESET) --log-level=WARNING -DPIPESHARD_PYTHON=$(VENV)/bin/python
	cmake --build --preset all --parallel $(JOBS)

test: everything
	ctest --preset default --parallel $(JOBS)

zoo: everything
	PYTHONPATH=build/python $(VENV)/bin/python tests/python/zoo/check.py habits
	PYTHONPATH=build/python $(VENV)/bin/python tests/python/zoo/check.py coupled
	PYTHONPATH=build/python $(VENV)/bin/python tests/python/zoo/check.py muon
	PYTHONPATH=build/python $(VENV)/bin/python tests/python/zoo/check.py models

fuzz:
	scripts/install_packages.sh fuzz
	cmake --preset asan --log-level=WARNING
	cmake --build --preset asan --parallel $(JOBS) --target fuzzer
	python3 scripts/fuzz.py --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

demo:
	scripts/install_packages.sh build
	$(MAKE) --no-print-directory program
	cp LICENSE build/demo.txt
	build/bin/pipeshard train gpt:layers=2,hidden=128,heads=4,seq=64,vocab=256 \
	  --data build/demo.txt --mesh 2x1 --stages 2 --microbatches 4 --batch 32 \
	  --optimizer adamw --lr 3e-3 --steps 300

wheel:
	python3 python/wheel/build.py --jobs $(JOBS)

package: product
	cpack --config build/CPackConfig.cmake

gpu-bundle:
	$(PYTHON) -m venv --clear .cache/bundle-venv
	.cache/bundle-venv/bin/pip install --quiet -c tests/requirements.txt nanobind
	rm -f build/python/pipeshard/_core.*.so
	cmake --preset $(PRESET) --log-level=WARNING -DPIPESHARD_CUDA=ON \
	  -DPIPESHARD_PYTHON=$(CURDIR)/.cache/bundle-venv/bin/python
	cmake --build build --parallel $(JOBS) --target pipeshard_product _core kernel_test devices_test
	python3 scripts/gpu_bundle.py build

clean:
	rm -rf build build-asan build-tsan build-wheel
