"""Notebooks that were handed out by earlier releases are updated whole."""

import json

import nbformat
import pytest

from labkit import labs
from labkit.classroom import build, edition, reading
from labkit.classroom.grading import assembly, written
from labkit.migrate import notebooks
from tests import released
from tests.support.classroom import code, save

OLD = released.read("0.1.0/notebooks")  # Each lab, solved.
RECENT = released.read("0.2.0/notebooks")  # Three labs, solved and blank.
SOLVED = [("0.1.0", name, data) for name, data in OLD.items()]
SOLVED += [("0.2.0", name.removeprefix("solved/"), data) for name, data in RECENT.items() if "solved/" in name]
each_solved = pytest.mark.parametrize(("version", "name", "data"), SOLVED, ids=[f"{v}-{n}" for v, n, _ in SOLVED])


def sources(notebook):
    return [cell.source for cell in notebook.cells]


def upgraded(notebook):
    return notebooks.upgrade(reading.parse(json.dumps(notebook).encode(), "x"))


@each_solved
def test_a_solved_notebook_becomes_todays_with_its_answers(version, name, data, tmp_path, cli):
    status, said, _ = cli("update", save(tmp_path / name, data))
    assert status == 0 and "Your code" not in said  # No answer needs a name that today's lab lacks.
    answers = {cell.id: cell.source for cell in reading.parse(data, name).cells if "SOLUTION" in cell.source}
    wanted = [answers.get(cell.id, cell.source) for cell in reading.read(labs.find(name).notebook).cells]
    updated = nbformat.read(tmp_path / name, 4)
    nbformat.validate(updated)
    assert [text for text in sources(updated) if "Note from" not in text] == wanted
    assert answers and set(answers.values()) <= set(wanted)


@each_solved
def test_the_grader_finds_the_lab_the_release_and_the_answers_without_any_metadata(version, name, data):
    cells = [{"cell_type": cell["cell_type"], "source": cell["source"]} for cell in json.loads(data)["cells"]]
    notebook = upgraded({"cells": cells})
    number = labs.find(name).number
    assert assembly.recognise(notebook) == edition.stamp_of(notebook)["lab"] == number
    assert edition.release_of(notebook) == version
    taken = "\n".join(cell.source for cell in assembly.assemble(notebook, number).cells if cell.cell_type == "code")
    answers = [cell.source for cell in notebook.cells if cell.cell_type == "code" and "SOLUTION" in cell.source]
    assert all(answer.partition("### BEGIN SOLUTION")[2].split("\n")[1].strip() in taken for answer in answers)
    assert "from labkit.training" not in taken


def test_old_scaffolds_and_text_are_not_taken_for_the_students(tmp_path, cli):
    """Lab 03's first scaffold has changed since 0.1.0."""
    name = "03_memory_planner.ipynb"
    today = reading.read(labs.find(name).notebook)
    for blank in (build.without_answers(reading.parse(OLD[name], name)), json.loads(RECENT[f"blank/{name}"])):
        notebook = upgraded(blank)
        assert sources(assembly.assemble(notebook, "03")) == sources(assembly.assemble(today, "03"))
        answers = written.answers_in(notebook, assembly.clean("03").written, assembly.given_hashes(notebook, "03"))
        assert not any(answer.text for answer in answers)
        cli("update", save(tmp_path / name, blank))
        assert sources(reading.read(tmp_path / name)) == sources(today)


def test_own_code_that_uses_the_old_modules_gets_a_notice(tmp_path, cli):
    notebook = json.loads(OLD["00_first_run.ipynb"])
    notebook["cells"].append(code("from labkit.training.tiny import model\nprint(orders.training())"))
    said = cli("update", save(tmp_path / "mine.ipynb", notebook))[1]
    assert "Your code imports labkit.training.tiny.model, which" in said and "Your code uses orders, which" in said
