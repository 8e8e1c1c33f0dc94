"""What students are handed."""

import json
import re
import shutil
import sys

import pytest

from labkit import labs
from labkit.classroom import release
from tests.support import ROOT, command
from tests.support.classroom import save, solved


def solutions(lab):
    """Each one's text, but for those so short that a brief may well hold the same words."""
    found = re.findall(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", labs.find(lab).source.read_text(), re.S)
    return [text for text in map(squeezed, found) if len(text) > 80]


def squeezed(text):
    return "".join(text.split())


def text_of(folder):
    texts = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        text = path.read_text(errors="replace")
        if path.suffix == ".ipynb":
            text = "".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
        texts.append(squeezed(text))
    return "\n".join(texts)


def test_a_release_holds_no_answer_and_no_dead_link(tmp_path):
    assert release.main([str(tmp_path)]) == 0
    answers = [text for lab in labs.everything() for text in solutions(lab)]
    in_sources, in_release = text_of(ROOT / "instructor"), text_of(tmp_path)
    assert len(answers) > 80 and all(text in in_sources for text in answers)
    assert [text for text in answers if text in in_release] == []
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"labkit", "notebooks", "docs"}
    for page in tmp_path.rglob("*.md"):
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()))


def test_a_release_grows_and_shrinks_and_keeps_what_is_not_its_own(tmp_path, capsys):
    release.main([str(tmp_path), "0-2"])
    save(tmp_path / ".git/HEAD", b"mine")
    save(tmp_path / "README.md", b"our course")
    release.main([str(tmp_path), "01,03"])
    assert [path.name[:2] for path in sorted((tmp_path / "notebooks").iterdir())] == ["01", "03"]
    assert {path.name[3:5] for path in tmp_path.glob("labkit/checks/lab*")} == {"01", "03"}
    assert (tmp_path / "README.md").read_text() == "our course" and (tmp_path / ".git/HEAD").exists()
    assert "Kept your edited README.md" in capsys.readouterr().out
    assert release.main([str(tmp_path / "docs")]) == 2 == release.main([str(tmp_path), "99"])


def test_init_hands_out_some_labs(tmp_path, cli):
    assert cli("init", tmp_path, "--lab", "2", "collectives", "--lab", "05")[0] == 0
    assert [path.name[:2] for path in sorted(tmp_path.glob("*.ipynb"))] == ["01", "02", "05"]


def test_the_syllabus_has_each_labs_own_hours():
    page = (ROOT / "docs/syllabus.md").read_text()
    for lab, path in labs.everything().items():
        hours = re.search(r"It takes:\* (\d+) hour", path.read_text())[1]
        assert re.search(rf"^\| \[{lab} .* \| {hours} \|$", page, re.M), lab


@pytest.mark.slow
def test_a_student_installs_from_a_release_and_points_weigh_an_exercise(tmp_path, monkeypatch):
    source = save(tmp_path / "instructor/00_first_run.py", labs.find("00").source.read_bytes())
    source.write_text(
        source.read_text().replace('"grade_id": "steps_per_epoch"', '"grade_id": "steps_per_epoch", "points": 10')
    )
    shutil.copytree(ROOT / "instructor/figures", tmp_path / "instructor/figures")
    notebook = solved("00")
    monkeypatch.setattr(labs, "sources", lambda: {"00": source})
    repository, site = tmp_path / "release", tmp_path / "site"
    release.main([str(repository), "00"])
    assert "labkit lab work" in command("make", "--dry-run", "lab", cwd=repository).stdout
    command("python", "-m", "pip", "install", "--no-deps", "--target", site, repository)
    shutil.rmtree(repository)

    def labkit(*words):
        return command(sys.executable, "-m", "labkit", *words, cwd=tmp_path, env={"PYTHONPATH": str(site)}).stdout

    assert labkit("init", "work").split()[1:] == ["work/00_first_run.ipynb"]
    for cell in notebook["cells"]:  # the student's own copy has no say
        cell["metadata"].get("nbgrader", {})["points"] = 99
    (row,) = json.loads(labkit("grade", save(tmp_path / "mine.ipynb", notebook), "--json"))["rows"]
    assert (row["score"], row["max_score"]) == (14, 14)
