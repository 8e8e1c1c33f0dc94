import json
import re
import shutil

import nbformat
import numpy as np
import pytest
from nbformat.v4 import new_code_cell
from PIL import Image

from labkit import UserError, labs
from labkit.checks import catalogue
from labkit.classroom import build, reading
from tests.support import ROOT, command, warm_server

LABS = labs.everything()
WAITS = re.compile(r"labkit\.passed\(|grep -q NotImplementedError")  # a cell that needs an answer


def exercises(lab):
    return [name for name, exercise in catalogue.everything().items() if exercise.lab == lab]


@pytest.mark.parametrize("lab", LABS)
def test_the_student_notebook_is_in_step_with_its_source(lab):
    student = build.without_answers(build.solved(LABS[lab]))
    assert (ROOT / "notebooks" / f"{LABS[lab].stem}.ipynb").read_text() == build.text(student), "run make notebooks"
    assert sorted(filter(None, map(reading.answer_id, student.cells))) == sorted(exercises(lab))
    assert "SOLUTION" not in build.text(student)


@pytest.mark.parametrize("lab", LABS)
def test_a_lab_has_drawings_a_build_and_review_questions(lab):
    solved = build.solved(LABS[lab])
    student = build.without_answers(solved)
    text = "\n".join(cell.source for cell in student.cells if cell.cell_type == "markdown")
    drawings = re.findall(r"!\[(.{40,})\]\(attachment:(.+)\)", text)
    assert len(drawings) >= 2
    assert {name for _, name in drawings} == {name for cell in student.cells for name in cell.get("attachments", {})}
    assert text.count("### Build: ") == 1 and "## Hand in" in text

    questions = [cell for cell in student.cells if reading.written_id(cell)]
    assert 3 <= len(questions) <= 4
    assert all(cell.source == reading.WRITTEN and cell.metadata.nbgrader.grade for cell in questions)
    published = (ROOT / "executed" / f"{LABS[lab].stem}.ipynb").read_text()
    for model_answer in (cell.source.splitlines()[1] for cell in solved.cells if reading.written_id(cell)):
        assert len(model_answer) > 40 and model_answer not in text
        assert json.dumps(model_answer, ensure_ascii=False)[1:-1] not in published


@pytest.mark.slow
def test_the_figures_are_those_that_the_drawings_make(tmp_path):
    shutil.copytree(ROOT / "instructor/drawings", tmp_path / "drawings")
    (tmp_path / "figures").mkdir()
    command("python", "-m", "drawings", cwd=tmp_path)
    shown = {name for source in LABS.values() for name in re.findall(r"\(figures/(.+)\)", source.read_text())}
    for folder in (tmp_path, ROOT / "instructor"):
        assert {path.name for path in (folder / "figures").iterdir()} == shown
    for name in shown:
        now, kept = (
            np.asarray(Image.open(f / "figures" / name).convert("L"), float) for f in (tmp_path, ROOT / "instructor")
        )
        assert now.shape == kept.shape and np.abs(now - kept).mean() < 0.5, f"{name}: run make figures"


def test_no_notebook_lacks_a_source():
    assert labs.everything().keys() == LABS.keys()


@pytest.mark.parametrize("lab", LABS)
def test_the_published_run_is_current_and_clean(lab):
    published = nbformat.read(ROOT / "executed" / f"{LABS[lab].stem}.ipynb", as_version=4)
    student = build.without_answers(build.solved(LABS[lab]), build.READERS)
    assert [cell.source for cell in published.cells] == [cell.source for cell in student.cells], "run make executed"
    assert build.published(published, LABS[lab]) == published  # raises on a warning or a local path
    assert any("image/png" in output.get("data", {}) for cell in published.cells for output in cell.get("outputs", ()))


def run(notebook, folder, env):
    nbformat.write(notebook, folder / "lab.ipynb")
    done = command("labkit", "run", folder / "lab.ipynb", "--out", folder / "my labs", "--json", env=env)
    (outcome,) = json.loads(done.stdout)["notebooks"]
    return outcome, nbformat.read(outcome["output"], as_version=4)


def right_before_and_after(executed):
    return map(int, re.search(r"(\d+) of 16 right before, (\d+) after", json.dumps(executed)).groups())


@pytest.mark.slow
def test_the_first_lab_fine_tunes_a_real_model_with_the_real_launcher(tmp_path):
    bare = {"PATH": "/usr/bin:/bin"}  # the environment is not activated
    outcome, executed = run(build.solved(LABS["00"]), tmp_path, bare)
    before, after = right_before_and_after(executed)
    assert outcome["checks_passed"] == len(exercises("00")) and before <= 2 and after >= 12


@pytest.mark.slow
@pytest.mark.parametrize("lab", LABS)
def test_the_untouched_lab_runs_offline_and_then_the_cells_that_wait_for_answers(lab, tmp_path):
    """So every cell runs. The answers are judged in test_grading.py."""
    solved = build.solved(LABS[lab])
    notebook = build.without_answers(solved)
    answers = [cell.source for cell in solved.cells if reading.answer_id(cell)]
    waiting = [cell.source for cell in solved.cells if cell.cell_type == "code" and WAITS.search(cell.source)]
    notebook.cells += map(new_code_cell, [*answers, "labkit.passed = lambda exercise: True", *waiting])
    outcome, executed = run(notebook, tmp_path, warm_server()[1])
    assert outcome["checks_not_attempted"] == len(exercises(lab))
    build.published(executed, LABS[lab])  # raises on a warning or a local path
    for cell in executed.cells[len(executed.cells) - len(waiting) :]:
        assert cell.outputs and not any(output.get("name") == "stderr" for output in cell.outputs)
    if lab == "00":
        _, after = right_before_and_after(executed)
        assert "Offline:" in json.dumps(executed) and after >= 12


@pytest.mark.parametrize(
    "cells",
    [
        "# %%\ndef f():\n    ### BEGIN SOLUTION\n    pass\n    ### END SOLUTION\n",
        '# %% nbgrader={"solution": true, "grade_id": "f"}\ndef f():\n    ### BEGIN SOLUTION\n    pass\n',
        '# %% nbgrader={"solution": true, "grade_id": "f"}\n### BEGIN SOLUTION\nf = 1\n### END SOLUTION\n',
        "# %% [markdown]\n# ### BEGIN SOLUTION\n# Because.\n# ### END SOLUTION\n",
        "# %% [markdown]\n# ![A picture](figures/absent.png)\n",
    ],
    ids=["no metadata", "no end marker", "no check", "a model answer with no metadata", "no such drawing"],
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
