PYTHON ?= python3
BIN := .venv/bin
CORE := qim_store/_native/_core.abi3.so
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes \
	-Wmissing-prototypes -Wvla -Werror

.PHONY: build demo test lint clean

build: $(CORE)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(CORE): .venv/installed $(wildcard native/*.c native/*.h) native/ffi_build.py
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

demo: build
	$(BIN)/qim demo

test: build
	$(BIN)/pytest -q -n 2

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	for source in native/*.c; do $(CC) -std=c11 -O2 $(WARNINGS) -c $$source -o /dev/null || exit 1; done

clean:
	rm -rf .venv build dist *.egg-info $(CORE)
