PYTHON ?= python3
BIN := .venv/bin
BACKEND := torch
DEMO_VENV := $(if $(filter torch,$(BACKEND)),.venv,build/engines/$(BACKEND))
PROTOC_BIN := build/protoc/bin
PROTOS := $(wildcard protos/rolltap/v1/*.proto)
CLIENT_PROTOS := $(filter-out %/worker.proto %/shared_calls.proto %_store.proto,$(PROTOS))
RELEASED_PROTOS := protos/released.binpb
NODE_READY := clients/typescript/node_modules/.package-lock.json
TRAINERS := trl trl_vllm verifiers verl
# Files keep their order, so that those which start real services are not left for last.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-gpu test-slow test-install test-deploy lint format stubs check-stubs clean
.PHONY: test-clickhouse
.PHONY: bench bench-check fuzz soak soak-short test-clients client-stubs check-client-stubs check-breaking release-protos
.PHONY: engines test-engines trainers test-trainers test-agents pins

demo: $(DEMO_VENV)/ready  ## Start everything, run one job and stop. BACKEND=vllm or sglang runs that engine on the CPU
	$(DEMO_VENV)/bin/python clients/examples/demo.py --backend $(BACKEND)

test: .venv/ready  ## The main test suite
	$(BIN)/pytest $(PARALLEL)

test-slow: .venv/ready  ## Tests on larger models, and those that kill services
	$(BIN)/pytest -m slow --timeout 1200 $(PARALLEL)

test-install: .venv/ready  ## Install the package outside the checkout, and run a job on it
	$(BIN)/pytest -m install

test-clients: .venv/ready check-client-stubs  ## Build the Go and TypeScript clients, and compare them with Python's
	$(BIN)/pytest -m clients tests/clients

test-deploy: .venv/ready build/clickhouse/ready  ## Install the chart into a real API server, and run its commands and the compose file's
	$(BIN)/pytest -m deploy tests/deploy

engines:  ## Build a venv for each of vLLM and SGLang, which runs the engine on a CPU
	@$(MAKE) --no-print-directory --jobs 2 build/engines/vllm/ready build/engines/sglang/ready

test-engines: .venv/ready engines  ## Tests on the real vLLM and SGLang, with one pytest process for each engine
	$(BIN)/pytest -m engines --timeout 1200 --numprocesses 2 --dist loadgroup

trainers: $(TRAINERS:%=build/trainers/%/ready)  ## Build a venv for each trainer, at a pinned version

test-trainers: $(TRAINERS:%=test-trainer-%)  ## The real TRL, verifiers and verl against a router

# verl caps transformers, so the tests of the `tap` extra run in its venv too. Its huggingface_hub has no pytest plugin.
test-trainer-verl: MORE := tests/tap tests/audit -p no:huggingface_hub
test-trainer-%: build/trainers/%/ready
	$(<D)/bin/python -m pytest tests/trainers/$* $(MORE)

test-agents: build/agents/ready  ## Real agent frameworks, with their defaults, in sessions
	$(<D)/bin/python -m pytest tests/agents

test-gpu:  ## The checks that need a GPU, in the order of their worth, with the Python that is on PATH
	$(PYTHON) -m tests.gpu $(STEPS)

test-clickhouse: test-clickhouse-cluster test-clickhouse-pinned test-clickhouse-newest  ## The telemetry tests on real servers

# `make test` has already run tests/telemetry/sql and tests/telemetry/clickhouse on the newest server.
test-clickhouse-newest: LEAVE := or clickhouse
test-clickhouse-newest: IGNORE := --ignore tests/telemetry/sql --ignore tests/telemetry/clickhouse
test-clickhouse-cluster: LEAVE := or clickhouse or hypothesis or one_server
test-clickhouse-%: .venv/ready build/clickhouse/ready
	$(BIN)/pytest tests/telemetry --clickhouse $* -m 'not (embedded or slow $(LEAVE))' $(IGNORE)

bench: .venv/ready build/peers/ready engines  ## Compare with the peers, and write the ratios to build/bench.json
	$(BIN)/python -m tests.benchmarks

bench-check: .venv/ready  ## Fail if a ratio in build/bench.json misses its goal. It runs the benchmarks first if they have not run
	@test -f build/bench.json || $(MAKE) bench
	$(BIN)/python -m tests.benchmarks.goals build/bench.json

soak: .venv/ready  ## Five minutes of mixed load with kill -9, checked against a ledger
	$(BIN)/python -m tests.benchmarks.soak

soak-short: .venv/ready  ## The same for 40 seconds
	$(BIN)/python -m tests.benchmarks.soak --seconds 40

fuzz: .venv/ready  ## The property tests, on many more examples from a new seed
	$(BIN)/pytest -m hypothesis --hypothesis-profile fuzz $(PARALLEL)

lint: .venv/ready check-stubs  ## Every static check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/buf format --write protos

protoc = $(PROTOC_BIN)/python -m grpc_tools.protoc -Iprotos --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS)

stubs: build/protoc/ready  ## Regenerate the Python stubs
	$(call protoc,clients/python)

check-stubs: build/protoc/ready
	rm -rf build/stubs && mkdir -p build/stubs
	$(call protoc,build/stubs)
	diff -r -x __init__.py -x py.typed -x __pycache__ build/stubs/rolltap/v1 clients/python/rolltap/v1

buf_generate = $(BIN)/buf generate protos $(addprefix --path ,$(CLIENT_PROTOS)) --template clients/$(1)/buf.gen.yaml --output $(2)

client-stubs: .venv/ready $(NODE_READY)  ## Regenerate the Go and TypeScript stubs
	$(call buf_generate,go,.)
	$(call buf_generate,typescript,.)

check-client-stubs: .venv/ready $(NODE_READY)
	$(call buf_generate,go,build/client-stubs)
	$(call buf_generate,typescript,build/client-stubs)
	diff -r build/client-stubs/clients/go/rolltapv1 clients/go/rolltapv1
	diff -r build/client-stubs/clients/typescript/src/gen clients/typescript/src/gen

check-breaking: .venv/ready  ## Refuse a change to the protos that breaks the last release's callers or data
	$(BIN)/buf breaking protos --against $(RELEASED_PROTOS)

release-protos: .venv/ready  ## At a release, make today's protos what later ones are checked against
	$(BIN)/buf build protos --exclude-source-info --output $(RELEASED_PROTOS)

pins:  ## Pin the images' packages at their newest releases
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv
	build/uv/bin/uv pip compile pyproject.toml $(addprefix --extra ,router telemetry worker traces) --upgrade \
	  --constraint constraints.txt --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
	  --no-annotate --custom-compile-command 'make pins' --quiet --output-file deploy/pins.txt

$(NODE_READY): clients/typescript/package.json clients/typescript/package-lock.json
	cd clients/typescript && npm ci --no-audit --no-fund

clean:
	rm -rf .venv build dist clients/typescript/dist clients/typescript/node_modules

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rolltap needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --no-deps trl==1.20.0  # the tests read its copies of real chat templates
	touch $@

# Stubs from this old generator run on protobuf 4.25 and later; newer ones refuse the releases that trainers pin.
# It conflicts with the main venv, and has wheels only up to Python 3.12.
build/protoc/ready:
	$(PYTHON) -m venv build/protoc
	$(PROTOC_BIN)/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@

# chdb 3.7.2 holds the server of ClickHouse 25.8, which deploy/ pins. See tests/support/clickhouse_servers.py.
build/clickhouse/ready: | .venv/ready
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target build/clickhouse chdb==3.7.2
	touch $@

# The gateway that the benchmarks compare with has a venv of its own.
build/peers/ready:
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet smg==1.13.0
	touch $@

# An engine's wheel asks for CUDA libraries, so it is installed without its dependencies, beside those that a CPU needs.
# The engines import a small part of these packages, so each module is compiled only once it is imported. Its bytecode is
# kept even under PYTHONDONTWRITEBYTECODE, or every start would compile it again.
# The stand-ins for the engine's kernels stay in tests/, and a .pth file puts them on the venv's path.
build/engines/%/ready: tests/engines/cpu/%/requirements.txt tests/engines/cpu/%/no-deps.txt constraints.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts --constraint constraints.txt --requirement $< --editable '.[all]'
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement $(word 2,$^)
	cd $(@D)/lib/python3*/site-packages && echo 'import site, sys; site.addsitedir("$(CURDIR)/$(<D)/site"); sys.dont_write_bytecode = False' > cpu_setup.pth
	touch $@

# The venv of a trainer, or of the agents, holds only what .venv lacks, or has at another version. A .pth file lends it the
# rest, torch included.
define borrowing_venv
$(PYTHON) -m venv --clear --without-pip $(@D)
for lent in $(abspath $(dir $(filter build/%,$|)) .venv); do \
  echo "import site, sys; site.addsitedir('$$(echo $$lent/lib/python3*/site-packages)'); sys.dont_write_bytecode = False"; \
done > $$(echo $(@D)/lib/python3*/site-packages)/lent.pth
$(@D)/bin/python -m pip install --quiet --no-compile --no-deps --ignore-installed --requirement $<
endef

build/trainers/trl_vllm/ready: tests/trainers/trl/packages.txt | build/engines/vllm/ready
build/trainers/%/ready: tests/trainers/%/packages.txt tests/trainers/quiet.pth | .venv/ready
	$(borrowing_venv)
	cp $(word 2,$^) $(wildcard $(<D)/*.pth) $(@D)/lib/python3*/site-packages
	touch $@

build/agents/ready: tests/agents/packages.txt | .venv/ready
	$(borrowing_venv)
	touch $@
