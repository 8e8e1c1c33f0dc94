PYTHON ?= python3
BIN := .venv/bin
BUILD := $(BIN)/python -m labkit.classroom.build
# For `make executed LABS=02`, the start of the names of the labs to run again; for `make release LABS=00-03`, those to hand out.
LABS ?=
SITE ?= build/site
SITE_TOOLS := build/site-tools

.PHONY: setup lab test quick lint figures notebooks solved executed bench release site

setup: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "labkit needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -r requirements.txt
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps -e .
	touch $@

lab: setup
	$(BIN)/python -m labkit lab work $(ARGS)

test: setup
	$(BIN)/python -m compileall -q labkit
	$(BIN)/python -m pytest -n 2 $(ARGS)

quick: setup
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy

figures: setup
	$(BIN)/python -m labkit.labs.common.draw_figures

notebooks: setup
	$(BUILD) notebooks notebooks

solved: setup
	$(BUILD) solved build/solved

executed: solved
	rm -rf build/run
	$(BIN)/python -m labkit run build/solved/$(LABS)*.ipynb --out build/run
	$(BUILD) executed executed --runs build/run

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

release: setup
	$(BIN)/python -m labkit.classroom.release build/release $(LABS)

# The site has tools of its own, and needs no torch.
site: $(SITE_TOOLS)/installed
	PYTHONPATH=. $(SITE_TOOLS)/bin/python website/build.py $(SITE) --packages $(SITE_TOOLS)/node_modules

$(SITE_TOOLS)/installed: website/requirements.txt website/package.json website/package-lock.json
	@command -v npm >/dev/null || (echo "The site needs npm, for Pyodide and MathJax: install Node.js." && exit 1)
	test -x $(SITE_TOOLS)/bin/python || $(PYTHON) -m venv $(SITE_TOOLS)
	$(SITE_TOOLS)/bin/python -m pip install --disable-pip-version-check -r website/requirements.txt
	cp website/package.json website/package-lock.json $(SITE_TOOLS)
	npm ci --ignore-scripts --no-audit --no-fund --prefix $(SITE_TOOLS)
	touch $@
