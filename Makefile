# A thin front for the presets in CMakePresets.json.
#   make        builds build/bin/pipeshard
#   make test   installs missing packages, builds everything and runs the tests
#   make demo   installs missing packages, builds the program and trains a small GPT

PRESET ?= default
# nproc would obey these two variables, which are meant for OpenMP programs.
JOBS ?= $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)

.PHONY: program test demo clean
.NOTPARALLEL:

program:
	cmake --preset $(PRESET) --log-level=WARNING
	cmake --build --preset program --parallel $(JOBS)

test:
	scripts/install_packages.sh build
	cmake --preset $(PRESET) --log-level=WARNING
	cmake --build --preset all --parallel $(JOBS)
	ctest --preset default

demo:
	scripts/install_packages.sh build
	$(MAKE) --no-print-directory program
	cp LICENSE build/demo.txt
	build/bin/pipeshard train gpt:layers=2,hidden=128,heads=4,seq=64,vocab=256 \
	  --data build/demo.txt --mesh 2x1 --stages 2 --microbatches 4 --batch 32 \
	  --optimizer adamw --lr 3e-3 --steps 300

clean:
	rm -rf build
