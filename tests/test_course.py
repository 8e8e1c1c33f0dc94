import json
import re

import nbformat
import pytest
from conftest import ROOT, command

from labkit import UserError
from labkit.checks import catalogue
from labkit.course import build, labs, reading

LABS = labs.sources()


def exercises(lab):
    return [name for name, exercise in catalogue.everything().items() if exercise.lab == lab]


@pytest.mark.parametrize("lab", LABS)
def test_the_student_notebook_is_in_step_with_its_source(lab):
    student = build.without_answers(build.solved(LABS[lab]))
    assert (ROOT / "notebooks" / f"{LABS[lab].stem}.ipynb").read_text() == build.text(student), "run make notebooks"
    assert sorted(filter(None, map(reading.answer_id, student.cells))) == sorted(exercises(lab))
    assert "SOLUTION" not in build.text(student)


def test_no_notebook_lacks_a_source():
    assert labs.student_notebooks().keys() == LABS.keys()


@pytest.mark.parametrize("lab", LABS)
def test_the_published_run_is_current_and_clean(lab):
    published = nbformat.read(ROOT / "executed" / f"{LABS[lab].stem}.ipynb", as_version=4)
    student = build.without_answers(build.solved(LABS[lab]), build.READERS)
    assert [cell.source for cell in published.cells] == [cell.source for cell in student.cells], "run make executed"
    assert build.published(published, LABS[lab]) == published  # raises on a warning or a local path
    assert any("image/png" in output.get("data", {}) for cell in published.cells for output in cell.get("outputs", ()))


@pytest.mark.slow
@pytest.mark.parametrize("lab", LABS)
def test_the_solved_lab_runs_and_passes_its_checks(lab, tmp_path):
    notebook = tmp_path / f"{LABS[lab].stem}.ipynb"
    notebook.write_text(build.text(build.solved(LABS[lab])))
    bare = {"PATH": "/usr/bin:/bin"}  # the environment is not activated
    done = command("labkit", "run", notebook, "--out", tmp_path / "my labs", "--json", env=bare)
    (outcome,) = json.loads(done.stdout)["notebooks"]
    assert outcome["checks_passed"] == len(exercises(lab))
    executed = nbformat.read(outcome["output"], as_version=4)
    build.published(executed, LABS[lab])
    if lab == "00":
        before, after = re.search(r"(\d+) of 16 right before, (\d+) after", json.dumps(executed)).groups()
        assert int(before) <= 2 and int(after) >= 12


@pytest.mark.slow
@pytest.mark.parametrize("lab", LABS)
def test_the_untouched_lab_runs_offline(lab, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "HF_HUB_CACHE": str(tmp_path / "empty")}
    (outcome,) = json.loads(command("labkit", "run", lab, "--out", tmp_path, "--json", env=offline).stdout)["notebooks"]
    assert outcome["checks_not_attempted"] == len(exercises(lab))
    if lab == "00":
        text = (tmp_path / "00_first_run.ipynb").read_text()
        assert "Offline:" in text and int(re.search(r"right before, (\d+) after", text)[1]) >= 12


@pytest.mark.parametrize(
    "cells",
    [
        "# %%\ndef f():\n    ### BEGIN SOLUTION\n    pass\n    ### END SOLUTION\n",
        '# %% nbgrader={"solution": true, "grade_id": "f"}\ndef f():\n    ### BEGIN SOLUTION\n    pass\n',
        '# %% nbgrader={"solution": true, "grade_id": "f"}\n### BEGIN SOLUTION\nf = 1\n### END SOLUTION\n',
    ],
    ids=["no metadata", "no end marker", "no check"],
)
def test_a_source_that_would_leak_or_skip_an_answer_is_refused(cells, tmp_path):
    (tmp_path / "99_x.py").write_text(cells)
    with pytest.raises(UserError):
        build.solved(tmp_path / "99_x.py")


def test_init_never_replaces_work(cli, tmp_path, monkeypatch):
    assert cli("init", tmp_path / "w")[0] == 0
    edited, untouched = sorted((tmp_path / "w").glob("*.ipynb"))[:2]
    edited.write_text("my work")
    for path in (edited, untouched):
        (tmp_path / path.name).write_text("next edition")
    monkeypatch.setattr(labs, "student_notebooks", lambda: {p.name[:2]: tmp_path / p.name for p in (edited, untouched)})
    assert "kept" in cli("init", tmp_path / "w")[1]
    assert (edited.read_text(), untouched.read_text()) == ("my work", "next edition")
