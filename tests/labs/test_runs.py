"""Run each lab once, offline, and grade that run."""

import json
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from labkit.classroom import build, reading
from tests.support import command, warm_server
from tests.support.answers import each_lab, exercises_of
from tests.support.notebooks import run

WAITS = re.compile(r"labkit\.passed\(|grep -q NotImplementedError")  # marks a cell that needs an answer


@pytest.mark.slow
@each_lab
def test_the_lab_runs_and_our_answers_get_full_marks(lab, tmp_path):
    # The untouched notebook comes first. Then come our answers, and again the cells that waited for them.
    solved = build.solved(lab)
    notebook = build.without_answers(solved)
    answers = {cell.id: cell.source for cell in solved.cells if reading.answer_id(cell)}
    waiting = [cell.source for cell in solved.cells if cell.cell_type == "code" and WAITS.search(cell.source)]
    notebook.cells += map(new_code_cell, [*answers.values(), "labkit.passed = lambda exercise: True", *waiting])
    outcome, executed = run(notebook, tmp_path, warm_server()[1])
    assert outcome["checks_not_attempted"] == len(exercises_of(lab))
    build.published(executed, lab)  # raises on a warning or a local path
    for cell in executed.cells[len(executed.cells) - len(waiting) :]:
        assert cell.outputs and not any(output.get("name") == "stderr" for output in cell.outputs)
    if (lab.folder / "test_lab.py").exists() and hasattr(lab.module("test_lab"), "examine_offline_run"):
        lab.module("test_lab").examine_offline_run(executed)

    # A student hands in the run with each answer in its own cell.
    del executed.cells[len(solved.cells) :]
    for cell in executed.cells:
        cell.source = answers.get(cell.id, cell.source)
    nbformat.write(executed, tmp_path / "handed in.ipynb")
    (row,) = json.loads(command("labkit", "grade", tmp_path / "handed in.ipynb", "--json").stdout)["rows"]
    assert [case for exercise in row["exercises"] for case in exercise["cases"] if not case["passed"]] == []
    assert row["lab"] == lab.number and len(row["exercises"]) == len(answers)
