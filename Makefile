# Every target builds .venv first, so a new machine needs only make and Python 3.14.
BIN := .venv/bin
OWN_UV := .tools/uv/bin/uv
UV := $(if $(shell command -v uv),uv,$(OWN_UV))
GET_UV := $(filter $(OWN_UV),$(UV))
export UV

.PHONY: demo install test lint bench bench-peers faults lock

demo: install
	$(BIN)/carpool demo

# An editable install compiles nothing, and where Python may not write bytecode, every start would.
install: .venv/installed
	$(BIN)/python -m compileall -q auditor benchmarks carpool carpool_core cli console datasites orchestrator policies

# The fault campaign fills the cores by itself, which would make other tests time out.
test: install
	scripts/test-programs
	$(BIN)/pytest --numprocesses auto --ignore tests/faults
	$(BIN)/pytest tests/faults

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

bench-peers: install
	scripts/test-programs
	$(BIN)/python -m benchmarks.peers

faults: install
	scripts/test-programs
	$(BIN)/python -m tests.faults $(OPTIONS)

lock: | $(GET_UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate \
		--python-version $(shell cat .python-version) pyproject.toml --group dev --output-file requirements.lock

# With bytecode compiled now, no later start pays for compiling torch.
.venv/installed: pyproject.toml requirements.lock .python-version | $(GET_UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --requirements requirements.lock --editable .
	touch $@

# Run from outside the checkout, where .python-version does not ask pyenv for a Python that may be absent.
$(OWN_UV):
	cd / && python3 -m venv "$(CURDIR)/.tools/uv"
	.tools/uv/bin/pip install --quiet uv
