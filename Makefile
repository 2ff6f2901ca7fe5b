PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
LEARNING_PEERS ?= .venv-learning-peers
OFFLINE_PEERS ?= .venv-offline-peers
HOSTS_VENV ?= .venv-hosts
OLDEST_VENV ?= .venv-oldest
BIN := $(VENV)/bin

# Ray starts several interpreters, and without bytecode on disk each compiles all that it imports. pip would compile on one
# core, and the packages' own tests too. Some packages ship files that are not valid Python, so a failure is no fault.
compile = $(1)/bin/python -W ignore -m compileall -qq -j0 -x '/tests?/' $(1)/lib headrace actors buffer cluster configs learner || true

# gymnax would hold Gymnasium below the pinned release, with which all that Headrace calls of it works. `make test-oldest`
# installs it in the ordinary way.
define add_gymnax
$(BIN)/python -m pip install --no-compile -c constraints.txt seaborn
$(BIN)/python -m pip install --no-compile -c constraints.txt --no-deps gymnax
endef

.PHONY: install demo test test-fast test-long test-oldest test-cluster test-slurm lint gpu-check bench bench-tools bench-offline evidence

install: $(VENV)/.installed

demo: install
	$(BIN)/headrace train cartpole-dqn

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not long"

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m long

test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow"

test-oldest: $(OLDEST_VENV)/.installed-oldest
	$(OLDEST_VENV)/bin/pytest -n 2 --dist loadgroup

# These need root, cc, sshd, rsync, nft and ip, and the second also SLURM and munge.
# The hosts see only their venv, so the project is copied into it.
test-cluster: HOST_TESTS := tests/on_hosts/test_ray_up.py
test-slurm: HOST_TESTS := tests/on_hosts/test_slurm.py
test-cluster test-slurm: $(VENV)/.installed-dev
	$(PYTHON) -m venv $(HOSTS_VENV)
	rm -rf build
	$(HOSTS_VENV)/bin/python -m pip install --compile -c constraints.txt ".[cluster]"
	HOSTS_VENV=$(abspath $(HOSTS_VENV)) $(BIN)/pytest $(HOST_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing. An active virtual environment comes first, then $(VENV), then whatever $(PYTHON) has.
gpu-check:
	$(if $(VIRTUAL_ENV),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON))) benchmarks/gpu_check.py

# All contenders stay on the CPU; only the learner's own benchmark takes a GPU.
# For a quick look: make bench TURNS=1 TURN_SECONDS=3 SOLVING_SEEDS=201
# To take turns with another version of Headrace too: make bench BASELINE=OTHER/.venv/bin/python
TURNS ?= 3
TURN_SECONDS ?= 5
bench: WITH_BASELINE := $(if $(BASELINE),--baseline-python $(BASELINE))
bench: ON_CPU := CUDA_VISIBLE_DEVICES= $(BIN)/python
bench: bench-tools $(VENV)/.installed-bench $(PEERS)/.installed
	$(ON_CPU) benchmarks/throughput.py --peer-python $(PEERS)/bin/python --json runs/throughput.json \
		--turns $(TURNS) --seconds $(TURN_SECONDS) $(WITH_BASELINE)
	$(BIN)/python benchmarks/chart.py runs/throughput.json runs/throughput.png
	$(ON_CPU) benchmarks/solving.py --peer-python $(PEERS)/bin/python $(if $(SOLVING_SEEDS),--seeds $(SOLVING_SEEDS))
	$(ON_CPU) benchmarks/start_up.py --turns $(TURNS) $(WITH_BASELINE)
	$(BIN)/python benchmarks/learner.py --turns $(TURNS)
	$(ON_CPU) benchmarks/scale.py
	$(ON_CPU) benchmarks/many_runners.py

bench-tools:
	@$(PYTHON) benchmarks/peers/system_packages.py

# About an hour and a half on one core. It makes only the runs that are missing.
bench-offline: $(VENV)/.installed-bench $(OFFLINE_PEERS)/.installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/offline_comparison.py runs/offline --peer-python $(OFFLINE_PEERS)/bin/python
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/going_online.py runs/offline/pendulum.npz

# Hours long. It makes only the curves that are missing, and can be stopped and started again.
evidence: $(VENV)/.installed-bench $(LEARNING_PEERS)/.installed
	$(LEARNING_PEERS)/bin/python benchmarks/peers/same_batch.py
	$(BIN)/python benchmarks/learning_suite.py --peer-python $(LEARNING_PEERS)/bin/python
	$(BIN)/python benchmarks/learning_report.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e .
	$(call compile,$(VENV))
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[dev]"
	$(add_gymnax)
	$(call compile,$(VENV))
	touch $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(BIN)/python -m pip install --compile -c constraints.txt -e ".[atari,box2d,minatar,mujoco,plot]"
	$(add_gymnax)
	$(call compile,$(VENV))
	touch $@

# Some of the oldest releases have no wheels for a Python newer than 3.12.
$(OLDEST_VENV)/.installed-oldest: pyproject.toml tests/oldest_requirements.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/oldest_requirements.py > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --no-compile -r $(@D)/requirements.txt -e .
	$(call compile,$(@D))
	touch $@

$(PEERS)/.installed: benchmarks/peers/requirements.txt
$(LEARNING_PEERS)/.installed: benchmarks/peers/learning-requirements.txt
$(OFFLINE_PEERS)/.installed: benchmarks/peers/offline-requirements.txt
$(PEERS)/.installed $(LEARNING_PEERS)/.installed $(OFFLINE_PEERS)/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --compile -r $<
	touch $@
