PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
GENERATED := client_sdk

.PHONY: demo test test-quick test-slow test-long test-hub lint docs generate lock

demo: $(VENV)/installed
	$(BIN)/mefa demo

# Side by side, as mypy's first run takes minutes on one core.
test: $(VENV)/installed
	$(MAKE) -j 2 lint test-quick

# Tests start hundreds of processes, which should not each compile the source.
test-quick: $(VENV)/installed
	$(BIN)/python -m compileall -q client_sdk server
	$(BIN)/pytest -q -n 2 -m 'not peers and not slow'

test-slow: $(VENV)/installed
	$(BIN)/pytest -q -n 2 -m 'slow and not long and not peers'

test-long: $(VENV)/installed
	$(BIN)/pytest -q -n 2 -m 'long and not peers'

test-hub: $(VENV)/installed
	$(BIN)/pytest -q -m hub

# mkdocstrings formats signatures with ruff, which it finds on PATH.
docs: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

lint: $(VENV)/installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/support/released/protos.binpb
	$(BIN)/hadolint Dockerfile
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
		$(MAKE) --silent generate GENERATED=$$fresh && \
		diff -r -x __pycache__ -x __init__.py $$fresh/mefa/v1 client_sdk/mefa/v1 || \
		{ echo "The generated code is out of date: run make generate."; exit 1; }

generate: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I protos protos/mefa/v1/*.proto \
		--python_out=$(GENERATED) --grpc_python_out=$(GENERATED) \
		--mypy_out=quiet:$(GENERATED) --mypy_grpc_out=quiet:$(GENERATED)

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PIP_FLAGS) --quiet --constraint constraints.txt --editable '.[server,pretrained,cluster,otel,dev]'
	touch $@

# Pins what is installed in the virtual environment, and XGBoost under its name for macOS too.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//; /^xgboost-cpu==/{h;s/-cpu//;G;}' > constraints.txt
