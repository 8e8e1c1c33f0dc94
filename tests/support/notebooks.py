"""Run a notebook as an instructor would."""

import json

import nbformat

from tests.support import command


def run(notebook, folder, env):
    nbformat.write(notebook, folder / "lab.ipynb")
    done = command("labkit", "run", folder / "lab.ipynb", "--out", folder / "my labs", "--json", env=env)
    (outcome,) = json.loads(done.stdout)["notebooks"]
    return outcome, nbformat.read(outcome["output"], as_version=4)
