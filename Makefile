PYTHON ?= python3
BIN := .venv/bin
BUILD := $(BIN)/python -m labkit.classroom.build
# The labs to build, test or hand out, such as 13, "01 05" or 00-03. Without it, all of them.
LABS ?=
# The labs whose solutions go into a release. Without it, none.
SOLUTIONS ?=
RUN := build/run/$(or $(LABS),all)
SITE ?= build/site
# For the site's first page: where the site will be published, and where visitors can clone the course. Both are optional.
export SITE_URL REPOSITORY
SITE_TOOLS := build/site-tools

.PHONY: setup lab test quick lint figures notebooks solved executed mutants bench gpu-kit release site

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
	$(BIN)/python -m compileall -q labkit labs
	$(BIN)/python -m pytest -n 2 $(if $(LABS),--labs "$(LABS)" tests/labs labs) $(ARGS)

quick: setup
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
# mypy refuses a package whose name starts with a digit, so it reads each lab's folder through a link.
	rm -rf build/typed && mkdir -p build/typed/course && ln -s ../../../labs/common build/typed/course/common
	for lab in $(notdir $(wildcard labs/[0-9]*)); do ln -s ../../../labs/$$lab build/typed/course/lab_$$lab; done
	MYPYPATH=build/typed $(BIN)/python -m mypy -p course --exclude '/(lab|test_\w+)\.py$$|/designs/'

figures: setup
	$(BIN)/python -m labkit.labs.common.draw_figures $(LABS)

notebooks: setup
	$(BUILD) notebooks notebooks $(LABS)

solved: setup
	$(BUILD) solved build/solved $(LABS)

executed: setup
	rm -rf "$(RUN)"
	$(BUILD) solved "$(RUN)/solved" $(LABS)
	$(BIN)/python -m labkit run "$(RUN)/solved" --out "$(RUN)/out"
	$(BUILD) executed executed $(LABS) --runs "$(RUN)/out"

mutants: setup
	$(BIN)/python -m labkit.labs.common.mutants $(LABS) $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

gpu-kit: setup
	$(BIN)/python gpu_kit/gather.py build/gpu-kit

release: setup
	$(BIN)/python -m labkit.classroom.release build/release $(LABS) --solutions $(SOLUTIONS)

# The site has tools of its own, and needs no torch.
site: $(SITE_TOOLS)/installed
	PYTHONPATH=. $(SITE_TOOLS)/bin/python website/build.py $(SITE) --packages $(SITE_TOOLS)/node_modules \
		--address "$$SITE_URL" --repository "$$REPOSITORY"

$(SITE_TOOLS)/installed: website/requirements.txt website/package.json website/package-lock.json
	@command -v npm >/dev/null || (echo "The site needs npm, for Pyodide and MathJax: install Node.js." && exit 1)
	test -x $(SITE_TOOLS)/bin/python || $(PYTHON) -m venv $(SITE_TOOLS)
	$(SITE_TOOLS)/bin/python -m pip install --disable-pip-version-check -r website/requirements.txt
	cp website/package.json website/package-lock.json $(SITE_TOOLS)
	npm ci --ignore-scripts --no-audit --no-fund --prefix $(SITE_TOOLS)
	touch $@
