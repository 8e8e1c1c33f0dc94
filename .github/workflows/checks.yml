# Runs the lint and the quick tests. `.ci/run` runs all the tests, which is too slow for every pull request.
name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install the CPU build of PyTorch, because PyPI's build brings several GB of CUDA libraries
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install "$(grep '^torch==' requirements.txt)" --index-url https://download.pytorch.org/whl/cpu
      - run: make setup
      - run: make lint
      - run: make quick
