# Each target does its own set-up, in .venv.

PYTHON ?= python3
PEERS ?= .venv-peers
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist loadfile
BUILD_INPUTS := pyproject.toml $(wildcard CMakeLists.txt server/native/*.* server/native/data/* server/native/device/*)
# Most modules of TensorFlow and PyTorch are never imported, so each is compiled when it first is, and then kept.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo stack test test-all test-gpu gpu-pack gpu-check cuda-report chaos bench bench-agreement bench-augment bench-video bench-gpu bench-fleet bench-crowd bench-storage bench-scale bench-groups bench-tables bench-text bench-hub bench-load bench-warm bench-cached bench-code bench-tf-data bench-startup bench-wire bench-kernel lint format reference proto clean

demo: .venv/installed  ## Serve some images and train on them. DATA=folder uses your own.
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

stack: .venv/installed  ## A server, a trainer and Prometheus, without Docker. DATA=folder uses your own; ARGS=--help.
	$(BIN)/python docker/stack.py $(if $(DATA),"$(DATA)") $(ARGS)

test: .venv/installed  ## The quick tests. Many wait for a time-out, so three processes and the files' own order keep two cores busy.
	$(PYTEST) --numprocesses 3 --no-loadscope-reorder -m "not heavy and not gpu"

test-all: .venv/with-test-all  ## The rest: installs, frameworks, a browser, sanitizers, Ray, S3 and other slow tests.
	$(PYTEST) --numprocesses 2 -m "heavy and not gpu"

test-gpu: .venv/with-gpu  ## On a machine with an NVIDIA GPU.
	$(BIN)/pytest -m gpu

gpu-pack: .venv/installed  ## Packs what gpu-check needs into out/gpu-pack. DATA=folder uses your JPEGs; ARGS=--help.
	$(BIN)/python -m benchmarks.gpu_pack $(if $(DATA),"$(DATA)") $(ARGS)

gpu-check:  ## The GPU's tests and benchmark, offline, with that pack and a Python that has PyTorch.
	PYTHON=$(PYTHON) scripts/gpu-check $(ARGS)

cuda-report: .venv/installed  ## Compiles the device code with the NVRTC of CUDA 12 and 13, and lists registers and spills.
	for extra in cuda12 cuda13; do $(BIN)/python scripts/cuda-report.py $$extra || exit; done

chaos: .venv/installed  ## Servers and ranks under 200 seeded faults. ARGS=--help.
	$(BIN)/python -m benchmarks.chaos $(ARGS)

bench: .venv/installed $(PEERS)/installed  ## Feedline beside other loaders. DATA=folder uses your JPEGs; ARGS=--help.
	$(BIN)/python -m benchmarks --peers "$(PEERS)" $(if $(DATA),"$(DATA)") $(ARGS)

bench-agreement: .venv/with-agreement  ## A pretrained ResNet on Feedline's batches and on torchvision's. Needs DATA=photos.
	$(BIN)/python -m benchmarks.agreement $(if $(DATA),"$(DATA)") $(ARGS)

bench-augment: .venv/installed $(PEERS)/installed  ## Crop, flip, RandAugment and erasing, beside a DataLoader.
	$(BIN)/python -m benchmarks.augment --peers "$(PEERS)" $(if $(DATA),"$(DATA)") $(ARGS)

bench-video: .venv/installed $(PEERS)/installed  ## Random clips of H.264, beside torchcodec and decord. DATA=folder uses your videos.
	$(BIN)/python -m benchmarks.video --peers "$(PEERS)" $(if $(DATA),"$(DATA)") $(ARGS)

bench-gpu: .venv/with-cuda13 $(PEERS)/installed  ## The CUDA kernel beside nvJPEG and the CPU kernel, and then serving.
	$(BIN)/python -m benchmarks.gpu --peers "$(PEERS)/bin/python" $(if $(DATA),"$(DATA)") $(ARGS)

bench-fleet: .venv/installed  ## Two servers beside one, each on a core of its own.
	$(BIN)/python -m benchmarks.fleet $(if $(DATA),"$(DATA)") $(ARGS)

bench-crowd: .venv/installed  ## 256 streams at once.
	$(BIN)/python -m benchmarks.crowd $(ARGS)

bench-storage: .venv/installed  ## S3 with added latency, beside local files. Needs SeaweedFS's `weed` on PATH.
	$(BIN)/python -m benchmarks.object_storage $(if $(DATA),--data "$(DATA)") $(ARGS)

bench-scale: .venv/installed  ## Resuming, a million files, and memory over many epochs.
	$(BIN)/python -m benchmarks.scale $(if $(DATA),"$(DATA)") $(ARGS)

bench-groups: .venv/installed  ## Batches of like lengths from ten million samples, and buckets of aspect ratio.
	$(BIN)/python -m benchmarks.groups $(if $(DATA),"$(DATA)") $(ARGS)

bench-tables: .venv/installed  ## CSV and TFRecord files beside tf.data, and the time to index.
	$(BIN)/python -m benchmarks.tables $(if $(DATA),"$(DATA)") $(ARGS)

bench-hub: .venv/installed $(PEERS)/installed  ## Photos in Parquet, beside a folder and `datasets`. Needs 5 GB of disk.
	$(BIN)/python -m benchmarks.hub --peers "$(PEERS)" $(if $(DATA),"$(DATA)") $(ARGS)

bench-text: .venv/installed $(PEERS)/installed  ## Tokenizing and packed rows, beside datasets, Grain, LitData and Zephon.
	$(BIN)/python -m benchmarks.text --peers "$(PEERS)" $(ARGS)

bench-load: .venv/installed  ## client.load beside a Pillow loop and tf.data.
	$(BIN)/python -m benchmarks.load $(if $(DATA),"$(DATA)") $(ARGS)

bench-warm: .venv/installed  ## A slow Python generator, beside tf.data's interleave and file cache.
	$(BIN)/python -m benchmarks.warm $(ARGS)

bench-cached: .venv/installed  ## Rows of tokens from a Generated's cache, beside Parquet.
	$(BIN)/python -m benchmarks.cached $(ARGS)

bench-code: .venv/installed  ## A NumpyMap on one core and on two.
	$(BIN)/python -m benchmarks.user_code $(ARGS)

bench-tf-data: .venv/installed  ## An unchanged tf.data program, beside itself in the trainer and tf.data service.
	$(BIN)/python -m benchmarks.tf_data $(if $(DATA),"$(DATA)") $(ARGS)

bench-startup: .venv/installed  ## The first batch beside `import tensorflow`, idle memory, and twenty reloads.
	$(BIN)/python -m benchmarks.startup $(if $(DATA),"$(DATA)") $(ARGS)

bench-wire: .venv/installed  ## The transport and the client alone.
	$(BIN)/python -m benchmarks.wire $(ARGS)

bench-kernel: .venv/installed  ## The image kernel alone, stage by stage.
	$(BIN)/python -m benchmarks.kernel $(if $(DATA),"$(DATA)") $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PYTHONPATH=client:server $(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python scripts/generate-reference.py --check
	PYTHON=$(PYTHON) scripts/generate-proto --check

format: .venv/installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

reference: .venv/installed  ## Writes docs/reference from the docstrings and --help.
	$(BIN)/python scripts/generate-reference.py

proto:
	PYTHON=$(PYTHON) scripts/generate-proto

clean:
	rm -rf .venv .venv-peers .venv-proto build dist out

.venv/installed: $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Feedline needs Python 3.11 or later: run make PYTHON=python3.11")'
	@PYTHON=$(PYTHON) scripts/install-build-tools
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	@touch $@

# Installs only the requirements, since pip would otherwise build the native modules again.
.venv/with-%: .venv/installed
	$(BIN)/python docker/image/requirements.py pyproject.toml $* > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@

# Several GB. A peer that fails to install is listed as absent; remove this file to try it again.
$(PEERS)/installed: benchmarks/peers/requirements.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	grep -v '^#' $< | while read -r peer; do $(PEERS)/bin/pip install --quiet $$peer || echo "Not installed: $$peer"; done
	@touch $@
