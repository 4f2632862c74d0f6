PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NEWEST_PYTHON := 3.15
JS := clients/js
REACT := examples/react_chat
RELEASE := 391cedc
export PATH := $(PATH):$(CURDIR)/$(BIN)
CORE := qim_store/_native/_core.abi3.so
RESULTS := $(wildcard native/results/*.c)
RESULTS_FLAGS = -Inative -DPy_LIMITED_API=0x030B0000 -isystem $(PYTHON_HEADERS)
PYTHON_HEADERS = "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes \
	-Wmissing-prototypes -Wvla -Werror

CLANG ?= clang
SANITIZE := -std=c11 -O1 -g -fno-omit-frame-pointer -Inative \
	-fsanitize=address,undefined -fno-sanitize-recover=all
SECONDS := 600
JOBS := 1
TARGET := kernels runs operations python results
FUZZED := $(patsubst native/%.c,build/fuzz/objects/%.o,$(wildcard native/*.c))
FUZZ_NEEDS := $(patsubst %,build/fuzz/%/fuzzer,$(filter kernels runs operations,$(TARGET))) \
	$(if $(filter python results,$(TARGET)),.venv/atheris) \
	$(if $(filter results,$(TARGET)),build/fuzz/results/_results.so)

.PHONY: acceptance partitions upgrade services services-stop conformance scale-out stack-kills owner-kills large-files proto js-schema
.PHONY: test test-all test-newest
.PHONY: build demo lint test-install torture chaos scale sanitize fuzz need-clang need-redis need-postgres need-seaweedfs need-chromium need-curl-jq need-nftables clean
.SECONDARY: $(FUZZED) $(patsubst fuzz/%.c,build/fuzz/harness/%.o,$(wildcard fuzz/*.c))

build: $(CORE) $(VENV)/dev

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[quick-tests]'
	touch $@

$(VENV)/dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(CORE): $(VENV)/installed $(wildcard native/*.[ch] native/results/*) native/ffi_build.py setup.py
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

demo: $(CORE)
	$(BIN)/qim demo

# ARGS goes to pytest.
test: $(CORE)
	$(BIN)/pytest -q -n 2 --dist worksteal --quick $(ARGS)

test-all: build $(JS)/node_modules $(REACT)/node_modules need-redis need-postgres need-seaweedfs need-chromium need-curl-jq $(if $(and $(QIM_TEST_REDIS_URL),$(QIM_TEST_SCYLLA_URL),$(QIM_TEST_KAFKA_URL)),,services)
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

# The quick tests on the newest Python: the one on PATH, or else conda-forge's.
test-newest:
	command -v python$(NEWEST_PYTHON) || test -d build/python || \
		micromamba create -y -q -p "$(CURDIR)/build/python" -c conda-forge python=$(NEWEST_PYTHON)
	PATH="$$PATH:$(CURDIR)/build/python/bin" $(MAKE) test PYTHON=python$(NEWEST_PYTHON) VENV=build/newest

# SERVICES=--tuned starts them for benchmarks.
services: build need-redis
	$(BIN)/python -m tests.services start $(SERVICES)

services-stop: $(VENV)/dev
	$(BIN)/python -m tests.services stop

lint: build $(JS)/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix $(JS) run --silent lint
	$(JS)/node_modules/.bin/eslint --config $(JS)/eslint.config.js $(REACT)/*.jsx $(REACT)/*.js
	npm --prefix $(JS) run --silent lint:web
	for source in native/*.c; do $(CC) -std=c11 -O2 $(WARNINGS) -c $$source -o /dev/null || exit 1; done
	for source in $(RESULTS); do \
		$(CC) -std=c11 -O2 $(WARNINGS) $(RESULTS_FLAGS) -c $$source -o /dev/null || exit 1; done

# An old protoc, because its code runs on every protobuf from that version on.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.71.0
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. qim_servers/_wire/*.proto

$(JS)/node_modules $(REACT)/node_modules: %/node_modules: %/package-lock.json
	@command -v npm >/dev/null || { echo "This needs Node 20 or later, with npm." >&2; exit 1; }
	cd $* && npm ci --silent
	touch $@

# The JavaScript SDK's types, from the API's description.
js-schema: build $(JS)/node_modules
	$(BIN)/python -m tests.js.schema

test-install: build
	tests/install.sh

torture: build
	$(BIN)/python -m tests.durability.torture --points 50000 --jobs 2
	QIM_TEST_LONG=1 $(BIN)/pytest -q -n 2 tests/durability
	QIM_TEST_LONG=1 $(BIN)/pytest -q tests/blocking/test_interruptions.py -k any_line

chaos: build need-redis need-postgres
	QIM_TEST_LONG=1 QIM_CHAOS_ROUNDS=20 $(BIN)/pytest -q -s tests/redis_lua/test_chaos.py \
		tests/redis_lua/test_sentinel.py tests/redis_lua/test_every_loss.py \
		tests/postgres/test_chaos.py tests/postgres/test_rows.py $(ARGS)

# The split stack on servers of its own, under load, while each role is killed and paused.
acceptance: build need-redis
	$(BIN)/python -m tests.acceptance $(ARGS)

# The split stack in network namespaces, under load, while its links are cut. It needs root.
partitions: build need-redis need-nftables
	$(BIN)/python -m tests.partitions $(ARGS)

# The split stack under load, while each process of the last release is replaced by this code.
upgrade: build services
	QIM_TEST_LONG=1 $(BIN)/pytest -q -s tests/release/test_rolling_upgrade.py $(ARGS)

# Every conformance test and pipeline crash on every configuration, but for those of scale-out.
conformance: build need-redis need-postgres
	QIM_TEST_LONG=1 $(BIN)/pytest -q -n 2 --timeout 1200 tests/conformance tests/lists tests/pipeline \
		tests/examples/test_custom_backend.py tests/test_collection.py \
		--ignore tests/conformance/test_scale_out.py $(ARGS)

# What is too long for `make test-all`: three Cassandra nodes, restores, every crash, a real trace.
scale-out: build services need-postgres
	QIM_TEST_LONG=1 $(BIN)/pytest -q -rP --timeout 1200 tests/scale_out tests/*/test_scale_out.py $(ARGS)

# Both SDKs through many more kills and rebuilds.
stack-kills: build services $(JS)/node_modules
	QIM_TEST_LONG=1 $(BIN)/pytest -q tests/js -k kills
	QIM_TEST_LONG=1 $(BIN)/pytest -q tests/stack/test_client_kills.py tests/stack/test_client_rebuild.py

# The web examples under gunicorn, through 50 kills of the store's owner in each variant.
owner-kills: build
	QIM_TEST_LONG=1 $(BIN)/pytest -q -s tests/examples/test_gunicorn.py $(ARGS)

# 1 GiB up and down, with the extra memory that it takes.
large-files: build need-seaweedfs
	QIM_TEST_LONG=1 $(BIN)/pytest -q -s tests/lsm/test_large_files.py tests/s3 tests/stack/test_files.py \
		-k large

scale: build
	$(BIN)/python -m qim_bench.scale $(ARGS)

# ARGS goes to pytest.
sanitize: build build/sanitize/_core.so build/sanitize/_results.so
	$(BIN)/python -m fuzz.sanitize build/sanitize \
		"$$($(CLANG) -print-file-name=libclang_rt.asan-$$(uname -m).so)" $(ARGS)

# Runs each TARGET for SECONDS, JOBS of them at once.
fuzz: build $(FUZZ_NEEDS)
	$(BIN)/python -m fuzz.run --seconds $(SECONDS) --jobs $(JOBS) $(TARGET)

need-redis: .venv/installed
	@command -v redis-server >/dev/null || tests/install-redis.sh

need-postgres: .venv/installed
	@{ { command -v initdb || ls /usr/lib/postgresql/*/bin/initdb; } && \
		{ command -v pgbouncer || ls /usr/sbin/pgbouncer; }; } >/dev/null 2>&1 || tests/install-postgres.sh

need-seaweedfs: .venv/installed
	@command -v weed >/dev/null || tests/install-seaweedfs.sh

need-chromium:
	@test -n "$(QIM_TEST_CHROMIUM)" || command -v chromium >/dev/null || \
		command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null || \
		tests/install-chromium.sh

need-curl-jq:
	@{ command -v curl && command -v jq && command -v openssl; } >/dev/null || \
		tests/install-debian.sh curl jq openssl

need-nftables:
	@{ command -v nft && command -v ip && command -v unshare; } >/dev/null || \
		tests/install-debian.sh nftables iproute2 util-linux

need-clang:
	@test -f "$$($(CLANG) -print-file-name=libclang_rt.fuzzer-$$(uname -m).a)" || { \
		echo "This needs clang, with its sanitizers and libFuzzer." \
			"On Debian: apt-get install clang libclang-rt-dev llvm" >&2; exit 1; }

.venv/atheris: .venv/installed
	$(BIN)/pip install --quiet atheris
	touch $@

# Not through setup.py: Python's own flags include -fwrapv, which hides signed overflow.
build/sanitize/_core.so: .venv/installed $(wildcard native/*.[ch]) native/ffi_build.py | need-clang
	mkdir -p $(@D)
	$(BIN)/python -c 'from native.ffi_build import ffi; ffi.emit_c_code("$(@D)/_core.c")'
	$(CLANG) $(SANITIZE) -shared -shared-libasan -fPIC $(@D)/_core.c native/*.c -o $@ \
		-I$(PYTHON_HEADERS)

build/fuzz/results/_results.so: SANITIZE += -fsanitize=fuzzer-no-link
build/sanitize/_results.so build/fuzz/results/_results.so: .venv/installed \
		$(wildcard native/*.h native/results/*) | need-clang
	mkdir -p $(@D)
	$(CLANG) $(SANITIZE) $(RESULTS_FLAGS) -shared -fPIC $(RESULTS) -o $@

build/fuzz/objects/%.o: native/%.c $(wildcard native/*.h) | need-clang
	@mkdir -p $(@D)
	@$(CLANG) $(SANITIZE) -fsanitize=fuzzer-no-link -c $< -o $@ \
		-Dmalloc=fuzz_malloc -Dcalloc=fuzz_calloc -Drealloc=fuzz_realloc

# The harnesses are not instrumented for coverage, so only the core's edges guide and count.
build/fuzz/harness/%.o: fuzz/%.c $(wildcard fuzz/*.h native/*.h) | need-clang
	@mkdir -p $(@D)
	@$(CLANG) $(SANITIZE) $(WARNINGS) -c $< -o $@

build/fuzz/%/fuzzer: $(addprefix build/fuzz/harness/,%.o harness.o store.o) $(FUZZED)
	@mkdir -p $(@D)
	@$(CLANG) $(SANITIZE) -fsanitize=fuzzer $^ -o $@

clean:
	rm -rf .venv build dist *.egg-info qim_store/_native/*.so $(JS)/node_modules $(JS)/types $(REACT)/node_modules

# The dev extra includes the bench one. ARGS goes to `qim bench`, or to pytest.
.PHONY: bench bench-kernels bench-stack
bench: build
	@mkdir -p build
	$(BIN)/qim bench --store lsm://build/bench --peers \
		--json build/bench.json --plot build/bench.png $(ARGS)

bench-stack: build
	$(BIN)/python -m qim_bench.stack $(ARGS)

# The last release, to measure beside this code. It needs a clone with the whole history.
build/release: | $(VENV)/installed
	mkdir -p build
	git archive --prefix=source/ --output $@.tar $(RELEASE)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --no-index --target $@ $@.tar

bench-kernels: build
	$(BIN)/pytest -q qim_bench/test_kernels.py --benchmark-max-time=0.25 \
		--benchmark-columns=min,median,iqr --benchmark-sort=name $(ARGS)
