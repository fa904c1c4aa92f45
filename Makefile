# Each target sets up the environment that it needs. .venv has current libraries, on any supported
# Python. .venv-tff has TensorFlow Federated (TFF) and the old libraries that it demands.
# .venv-models has current libraries with PyTorch, JAX, Hugging Face's and Flower.
PYTHON ?= python3
TFF_PYTHON ?= python3.11
BIN := .venv/bin
READY := .venv/ready
TFF_BIN := .venv-tff/bin
TFF_READY := .venv-tff/ready
MODELS_BIN := .venv-models/bin
MODELS_READY := .venv-models/ready

TFF_FITS := $(shell $(TFF_PYTHON) -c 'import platform as p; print(p.system(), p.machine(), \
	*p.python_version_tuple()[:2])' 2>/dev/null | grep -x 'Linux x86_64 3 11')
NO_TFF := TFF needs Python 3.11 on Linux x86-64: set TFF_PYTHON to one, or compile plans on such a machine and run them here.
NO_MODELS := .venv-models is locked for Python 3.11 on Linux x86-64: set TFF_PYTHON to one.
# Makes a target where its environment can be installed, and elsewhere says why not.
if_fits = $(if $(TFF_FITS),$(MAKE) --no-print-directory $(1),echo "Skipped $(1). $(2)")
if_tff = $(call if_fits,$(1),$(NO_TFF))

PYTEST := pytest --numprocesses 2 --dist loadfile --quiet
QUICK := tests/checkpoints tests/rounds/test_corpus.py \
	$(patsubst %,tests/history/test_%.py,fork replay retries)

.PHONY: setup setup-tff setup-models stores demo digits-plan test test-current test-tff \
	test-quick test-slow test-slow-tff test-frameworks lint bench fuzz protos lock

setup: $(READY)
	@$(call if_tff,setup-tff)

setup-tff: $(TFF_READY)

setup-models: $(MODELS_READY)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint lock/current.txt uv

$(READY): lock/current.txt setup.py | $(BIN)/uv
	$(BIN)/uv pip sync --quiet --python .venv --compile-bytecode $<
	$(BIN)/uv pip install --quiet --python .venv --no-deps --editable .
	touch $@

$(TFF_READY): lock/tff.txt setup.py | $(BIN)/uv
	$(if $(TFF_FITS),,$(error $(NO_TFF)))
	test -d .venv-tff || $(TFF_PYTHON) -m venv --without-pip .venv-tff
	$(BIN)/uv pip sync --quiet --python .venv-tff --compile-bytecode $<
	$(BIN)/uv pip install --quiet --python .venv-tff --no-deps --editable .
	touch $@

# uv would ignore pip's settings, by which one asks for PyTorch's build for the CPU.
$(MODELS_READY): lock/models.txt setup.py | $(BIN)/uv
	$(if $(TFF_FITS),,$(error $(NO_MODELS)))
	test -d .venv-models || $(TFF_PYTHON) -m venv .venv-models
	$(BIN)/uv pip install --quiet --python .venv-models --no-deps --requirements $< --editable .
	$(MODELS_BIN)/pip install --quiet --no-compile torch==2.13.0
	touch $@

# Real S3 servers, and Prometheus. The tests that need them skip without them.
stores: build/stores/bin/prometheus

build/stores/bin/prometheus:
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/stores" --channel conda-forge \
		minio-server seaweedfs prometheus

demo: $(READY)
	$(BIN)/python examples/demo.py

digits-plan: $(TFF_READY)
	$(TFF_BIN)/fedbeam compile examples/digits.py:process \
		--preprocess examples/digits.py:preprocess --no-tflite --out examples/digits_plan

test: test-current
	@$(call if_tff,test-tff)

test-current: $(READY)
	$(BIN)/$(PYTEST) -m 'not slow and not tff'

test-tff: $(TFF_READY)
	$(TFF_BIN)/$(PYTEST) -m 'not slow and (tff or both)'

test-quick: $(READY)
	$(BIN)/$(PYTEST) -m 'not slow and not tff' $(QUICK)

test-slow: $(READY)
	$(BIN)/$(PYTEST) -m 'slow and not tff'
	@$(call if_tff,test-slow-tff)
	@$(call if_fits,test-frameworks,$(NO_MODELS))

test-slow-tff: $(TFF_READY)
	$(TFF_BIN)/$(PYTEST) -m 'slow and (tff or both)'

test-frameworks: $(MODELS_READY)
	$(MODELS_BIN)/$(PYTEST) -m slow tests/frameworks

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each suite makes the environments that it needs.
bench: $(READY)
	$(BIN)/python -m benchmarks $(SUITES)

.venv-peers/ready: benchmarks/peers.txt | $(TFF_READY)
	$(BIN)/uv venv --quiet --clear --python $(TFF_BIN)/python .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers --compile-bytecode --requirements $<
	touch $@

fuzz: $(READY)
	$(BIN)/python -m tests.checkpoints.fuzz -max_total_time=600
	$(BIN)/python -m tests.analytics.fuzz -max_total_time=600

protos: $(TFF_READY)
	$(TFF_BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. fedbeam/protos/*.proto
# Devices check these messages' full names, which a user's own copy of the protocol has too.
	sed -i 's/_descriptor_pool.Default()/_descriptor_pool.DescriptorPool()/' protos/devices_pb2.py

# Pins stay as they are where they can. `make lock UPGRADE=--upgrade` moves them to the newest.
LOCK := $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 $(UPGRADE)
LOCK_CURRENT := $(LOCK) --universal --override lock/current-overrides.in
LOCK_LINUX := $(LOCK) --python-platform x86_64-manylinux_2_31
LOCK_TFF := $(LOCK_LINUX) --override lock/tff-overrides.in
LOCK_MODELS := $(LOCK_LINUX) --override lock/models-overrides.in

lock: | $(BIN)/uv
	$(LOCK_CURRENT) --all-extras --output-file lock/current.txt setup.py lock/current.in
	$(LOCK_TFF) --all-extras --output-file requirements.txt setup.py lock/requirements.in
	$(LOCK_TFF) --output-file lock/tff.txt requirements.txt lock/tff.in
	$(LOCK_MODELS) --output-file lock/models.txt setup.py lock/models.in
