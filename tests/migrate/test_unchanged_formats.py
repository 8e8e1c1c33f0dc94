"""What 0.3.0 stored. Its formats are today's, so all of it must open with no migration."""

import json

import pytest

import labkit
from labkit import labs
from labkit.classroom import reading
from tests import released
from tests.migrate.test_checkpoints import resume
from tests.support.launching import same_curve


@pytest.mark.slow
@pytest.mark.parametrize("name", json.loads(released.read("0.3.0/runs")["launches.json"]))
def test_a_checkpoint_resumes_on_its_curve(name, tmp_path):
    released.unpack("0.3.0/runs", tmp_path)
    same_curve(resume(tmp_path, name, f"{name}/checkpoint-2", "resumed"), labkit.read_report(tmp_path / name))


def test_a_grading_folder_keeps_its_grades(tmp_path, cli):
    out = released.unpack("0.3.0/grades", tmp_path) / "grades"
    then = (out / "gradebook.csv").read_bytes()
    assert cli("grade", "--out", out)[0] == 0
    assert (out / "gradebook.csv").read_bytes() == then and "Núñez".encode() in then


def test_a_notebook_keeps_its_answers(tmp_path, cli):
    folder = released.unpack("0.3.0/notebooks", tmp_path) / "solved"

    def answers():
        cells = [cell for path in sorted(folder.glob("*.ipynb")) for cell in reading.read(path).cells]
        return [cell.source for cell in cells if "SOLUTION" in cell.source]

    then = answers()
    assert cli("update", folder)[0] == 0
    assert answers() == then and len(then) > 10
    for path in folder.glob("*.ipynb"):
        assert reading.read(path).metadata["labkit"] == reading.read(labs.find(path.name).notebook).metadata["labkit"]
