# docs/testing.md describes every target.
SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c
export PATH := $(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH):/usr/sbin:/sbin

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET)/venv
# Cargo would otherwise keep to the job limit that `make test` sets for its own steps.
CARGO := env -u MAKEFLAGS -u MFLAGS cargo
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
LAB := scripts/isolated env PYTHONPATH=$(CURDIR)/tests $(VENV)/bin/python
SHELL_SCRIPTS := .ci/run $(wildcard scripts/*) tests/lab/agent.sh $(wildcard tests/deploy/*/*.sh) \
	$(wildcard tests/frameworks/*/*/*.sh examples/harbor/*.sh examples/harbor/task/*/*.sh)
HARBOR := $(TARGET)/frameworks/harbor
DENO := DENO_DIR=$(TARGET)/deno DENO_NO_UPDATE_CHECK=1 $(VENV)/bin/deno

# With SDK_VERSION, test-sdk puts that release of `e2b` here, ahead of the installed one.
SDK = $(TARGET)/e2b-$(SDK_VERSION)

# The test host is too slow for `make test` to run the whole suite in it.
FIRECRACKER_CORE := tests/test_isolation.py tests/test_pause.py

# The Cargo profile of the program that is built and tested.
export LAB_PROFILE ?= release
NEEDS ?= test
ENGINE ?= qemu
MINUTES ?= 30
# More arguments for pytest, the simulation or `coppice bench`.
ARGS ?=
# Those and one more, quoted for another run of make.
with = '$1 $(subst ','\'',$(ARGS))'

.PHONY: demo test test-unit test-sim test-qemu test-cluster test-deploy test-compose test-kubernetes \
	test-firecracker test-firecracker-if-present test-long test-sdk test-frameworks test-install check-mac \
	soak fuzz bench bench-firecracker bench-harbor lint build dist seed harbor deps clean

demo: NEEDS = demo
demo: seed
	scripts/demo

# Building every target at once gives the binary and the unit tests one set of dependencies. The
# suites wait half of the time, so four of them keep two cores busy, and Clippy takes what is left.
test:
	$(MAKE) --no-print-directory -j5 LAB_PROFILE=quick CARGO_TARGETS='--workspace --all-targets' \
		FIRECRACKER_FILES='$(FIRECRACKER_CORE)' ARGS=$(call with,--brief) test-qemu-g-q \
		test-qemu-a-f test-qemu-r-z test-cluster lint test-unit test-firecracker-if-present
	@scripts/has-test-host || true

lint: build $(VENV)/installed harbor
	$(CARGO) fmt --all --check
	$(VENV)/bin/ruff format --check --cache-dir $(TARGET)/ruff
	$(VENV)/bin/ruff check --cache-dir $(TARGET)/ruff
	$(VENV)/bin/mypy --cache-dir $(TARGET)/mypy
	cd python && if [ -d $(HARBOR) ]; then $(HARBOR)/bin/mypy --cache-dir $(TARGET)/mypy; fi
	cd crates/api/dashboard && $(DENO) fmt --check --quiet && $(DENO) lint --quiet && $(DENO) check --quiet *.js
	PATH=$$PATH:$(TARGET)/tools/bin $(CARGO) deny --locked --log-level error check licenses sources
	shellcheck $(SHELL_SCRIPTS)
	nice -n 19 $(CARGO) clippy --locked --profile $(LAB_PROFILE) --workspace --all-targets -- -D warnings

test-unit: build
	$(CARGO) test --locked --profile $(LAB_PROFILE) --workspace \
		--config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/isolated"'

test-sim: deps
	$(CARGO) test --locked --profile $(LAB_PROFILE) --package coppice-sim -- $(or $(ARGS),--count 5000)

# Each line carries its engine, since `make test` runs the two suites side by side.
suite = $(LAB) -u -m pytest -o cache_dir=$(TARGET)/lab/pytest-$1 --engine $1 $2 $(ARGS) 2>&1 \
	| sed -u 's/^/[$1] /'

test-qemu: seed $(VENV)/installed harbor
	$(call suite,qemu)

# A run keeps at most one core busy, so `make test` splits the suite by the files' first letters.
test-qemu-%: seed $(VENV)/installed harbor
	$(call suite,qemu,tests/test_[$*]*.py)

test-cluster: seed $(VENV)/installed
	$(call suite,$(ENGINE),tests/cluster)

test-deploy: deps
	scripts/check-deploy

test-compose test-kubernetes: LAB := $(subst scripts/isolated,scripts/container-host,$(LAB))
test-compose test-kubernetes: test-%: seed $(VENV)/installed
	scripts/container-tools
	$(call suite,qemu,tests/deploy/test_$*.py)

# A check links nothing, so the C libraries, which would need Apple's SDK, are left unbuilt.
MAC := aarch64-apple-darwin
check-mac: deps
	rustup target add $(MAC)
	$(CARGO) check --locked --package coppice --target $(MAC) \
		$$(for links in zstd $$($(CARGO) metadata --format-version 1 | grep -o 'ring_core_[0-9_]*' | head -n 1); do \
			echo "--config target.$(MAC).$$links.rustc-link-lib=[]"; done)

test-install: dist
	scripts/check-install $(ARGS)

test-firecracker: seed $(VENV)/installed
	@scripts/has-test-host
	$(call suite,firecracker)

test-firecracker-if-present: seed $(VENV)/installed
	@if scripts/has-test-host; then $(call suite,firecracker,$(FIRECRACKER_FILES)); fi

test-long:
	@scripts/install-deps long
	$(MAKE) --no-print-directory -j2 -k ARGS=$(call with,--long) \
		test-firecracker-if-present test-qemu test-cluster

test-sdk: seed $(VENV)/installed
	$(if $(SDK_TESTS),,$(error name the SDK's tests: make test-sdk SDK_TESTS=E2B/packages/python-sdk))
	$(if $(SDK_VERSION),$(VENV)/bin/pip install --quiet --upgrade --target $(SDK) e2b==$(SDK_VERSION))
	$(subst /tests ,/tests:$(SDK) ,$(LAB)) -m lab.sdk_suite $(ENGINE) '$(SDK_TESTS)' $(ARGS)

test-frameworks: override ARGS += --frameworks -m frameworks
test-frameworks: seed $(VENV)/installed
	scripts/frameworks
	$(call suite,$(ENGINE))
	$(call suite,$(ENGINE),tests/cluster)

soak: override ARGS += tests/test_soak.py -s --soak $(MINUTES)
soak: seed $(VENV)/installed
	$(call suite,$(ENGINE))

fuzz: deps
	scripts/fuzz $(ARGS)

bench: seed $(VENV)/installed
	@$(LAB) -m lab.bench qemu $(ARGS)

bench-firecracker: seed $(VENV)/installed
	@scripts/has-test-host
	@$(LAB) -m lab.bench firecracker $(ARGS)

bench-harbor: seed $(VENV)/installed harbor
	@$(LAB) -m lab.harbor_bench $(ENGINE)

dist: NEEDS = demo
dist: build
	@scripts/dist

harbor: | deps
	@scripts/frameworks harbor

seed: build
	scripts/seed

build: deps
	$(CARGO) build --locked --profile $(LAB_PROFILE) $(CARGO_TARGETS)

deps:
	@scripts/install-deps $(NEEDS)

$(VENV)/installed: tests/requirements.txt python/pyproject.toml | deps
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $< --editable python/
	touch $@

clean:
	$(SUDO) rm -rf $(TARGET)/lab
	$(CARGO) clean
