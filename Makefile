PYTHON ?= python3
PROMPT ?= Explain in three sentences what a mixture-of-experts model is.
BIN := .venv/bin
PROTOS := $(wildcard protos/moeray/v1/*.proto)
PROTOC := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos $(PROTOS)
SERVED := tests/served tests/granite/test_served.py tests/expert_actors/test_autoscaler.py
DASHBOARD := cluster/monitoring/grafana/dashboards/moeray.json
IN_SPARE_TIME := nice -n 19 $(BIN)/pytest --durations 15 --timeout 1500 $(addprefix --ignore ,$(SERVED))

.PHONY: run test served quick long triton test-quick gpu-check cluster-test lint stubs dashboard

run: .venv/installed  ## Answer a prompt with the default model.
	@$(BIN)/moeray generate "$$PROMPT"
export PROMPT

# The tests that start Ray have deadlines, so they run one at a time and come first. They leave a
# core idle much of the time, which the other lanes fill.
test: .venv/installed-dev  ## Every check.
	@$(MAKE) --no-print-directory --output-sync --keep-going -j4 served quick long triton

served:
	$(BIN)/pytest --durations 15 $(SERVED)

quick:
	nice -n 19 $(MAKE) --no-print-directory lint test-quick

long:
	$(IN_SPARE_TIME) -m "(slow or granite) and not triton and not extra"

triton:
	$(IN_SPARE_TIME) -m "triton and not extra"

test-quick: .venv/installed-dev  ## The tests that take no time, and need neither Ray nor a download.
	$(BIN)/pytest -m "not (triton or slow or granite or extra)"

cluster-test: .venv/installed-dev  ## `ray up`, faults and `ray down` on three test hosts. Needs root.
	$(BIN)/pytest tests/served/test_ray_up.py -m "" -v -s

gpu-check:  ## The GPU's tests and speed, with $(PYTHON) as it is: nothing is installed or downloaded.
	HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && \
	  $(PROTOC) --python_out=$$fresh --mypy_out=quiet:$$fresh --grpc_python_out=$$fresh && \
	  diff -r -x __init__.py -x __pycache__ $$fresh/moeray/v1 moeray/v1 || \
	  { echo "The stubs in moeray/v1 are stale: run 'make stubs'."; exit 1; }
	@$(BIN)/python cluster/monitoring/dashboard.py | diff $(DASHBOARD) - || \
	  { echo "The dashboard is stale: run 'make dashboard'."; exit 1; }

stubs: .venv/installed-dev  ## Regenerate moeray/v1 and the clients' keywords from the .proto files.
	$(PROTOC) --python_out=. --mypy_out=quiet:. --grpc_python_out=.
	$(BIN)/python -P protos/client_options.py > moeray/client/options.py

dashboard: .venv/installed-dev  ## Regenerate Grafana's dashboard.
	$(BIN)/python cluster/monitoring/dashboard.py > $(DASHBOARD)

# A .venv that `uv run` has made has no pip.
$(BIN)/pip3:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m ensurepip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip3
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip3
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
