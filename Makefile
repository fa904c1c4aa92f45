# Every target sets up .venv first. TFF needs Python 3.11.
PYTHON ?= python3.11
BIN := .venv/bin
READY := .venv/ready

.PHONY: setup demo test test-slow lint bench fuzz protos lock

setup: $(READY)

# --no-deps, because the lock overrides pins of TFF that can no longer be met.
$(READY): requirements.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps \
		--requirements requirements.txt --editable .
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet -m slow

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) .venv-peers/ready
	$(BIN)/python -m benchmarks $(SUITES)

.venv-peers/ready: benchmarks/peers.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers --compile-bytecode --requirements $<
	touch $@

fuzz: $(READY)
	$(BIN)/python -m tests.checkpoints.fuzz -max_total_time=600

protos: $(READY)
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. fedbeam/protos/*.proto
# Devices check these messages' full names, which a user's own copy of the protocol has too.
	sed -i 's/_descriptor_pool.Default()/_descriptor_pool.DescriptorPool()/' protos/devices_pb2.py

lock: $(READY)
	$(BIN)/uv pip compile --quiet --python-version 3.11 --no-header --no-annotate --all-extras \
		--override lock/overrides.txt --output-file requirements.txt setup.py lock/development.txt
