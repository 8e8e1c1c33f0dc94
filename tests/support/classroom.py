"""Make up submissions."""

import csv
import functools
import json

from labkit import labs
from labkit.classroom import build


@functools.cache
def _solved_text(lab):
    return build.text(build.solved(labs.find(lab)))


def solved(lab="02"):
    return json.loads(_solved_text(lab))


def untouched(lab="02"):
    return json.loads(labs.find(lab).notebook.read_text())


def code(source):
    return {"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": None}


def cell(notebook, cell_id):
    return next(found for found in notebook["cells"] if found.get("id") == cell_id)


def answering(notebook=None, **sources):
    notebook = notebook or solved()
    for exercise, source in sources.items():
        cell(notebook, exercise)["source"] = source
    return notebook


def save(path, notebook):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(notebook if isinstance(notebook, bytes) else json.dumps(notebook, indent=1).encode())
    return path


def table(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))
