"""Grading folders of earlier releases open whole, and no grade changes."""

import json

import pytest

from labkit import formats
from labkit.classroom.grading import names, records, term, worker
from labkit.migrate import grades
from tests import released
from tests.support.classroom import save, table


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_grades(then, now):
    """Columns may have been added, and rows for missing work. Names are now the roster's, and every row has a lab."""
    now = [row for row in now if row["status"] != "missing"]

    def by_file(row):
        return row["file"], row["score"]

    for old, new in zip(sorted(then, key=by_file), sorted(now, key=by_file), strict=True):
        new["flags"] = " ".join(flag for flag in new["flags"].split() if not flag.startswith("edition-"))
        new["lab"] = old["lab"] and new["lab"]
        assert names.spellings(old["student"]) & names.spellings(new["student"])
        assert {key: new[key] for key in old} == old | {"student": new["student"]}


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_folder_keeps_its_seed_its_grades_and_its_originals(version, tmp_path, cli):
    out = released.unpack(f"{version}/grades", tmp_path) / "grades"
    before = contents(out)
    then = table(out / "gradebook.csv")
    grades.upgrade(out)
    upgraded = contents(out)
    assert set(before.values()) - {b""} <= set(upgraded.values())
    grades.upgrade(out)
    assert contents(out) == upgraded
    assert json.loads(upgraded["records/settings.json"])["format_version"] == formats.GRADING_RECORD

    report = json.loads(cli("grade", "--out", out, "--json")[1])
    assert report["seed"] == json.loads(before["records/settings.json"])["seed"]
    assert not [note for note in report["notes"] if " is now " in note]
    assert_same_grades(then, table(out / "gradebook.csv"))
    executed = {data for name, data in before.items() if name.startswith("students/") and name.endswith(".ipynb")}
    assert executed and executed <= {data for name, data in contents(out).items() if name.startswith("students/")}


@pytest.mark.parametrize("edited", ["gradebook.csv", "files.csv"])
def test_0_1_0_keeps_its_class_when_a_table_is_lost_and_one_more_is_graded(edited, tmp_path, cli):
    out = released.unpack("0.1.0/grades", tmp_path) / "grades"
    then = table(out / "gradebook.csv")
    (out / edited).write_text("my notes")
    assert cli("grade", save(tmp_path / "ed.ipynb", b"{"), "--out", out)[0] == 0
    now = [row for row in table(out / "gradebook.csv") if row["status"] != "missing"]
    assert [row["student"] for row in now] == ["ana", "bo", "cy", "di", "ed"] and now[0]["flags"] == "edition-0.1.0"
    assert_same_grades(then, now[:4])
    assert [path.read_text() for path in out.glob("*.edited-*")] == ["my notes"]


def test_0_1_0_lists_the_grades_that_change_when_its_download_is_graded_again(tmp_path, cli, monkeypatch):
    out = released.unpack("0.1.0/grades", tmp_path) / "grades"
    verdict = {"exercise": "steps_per_epoch", "cases": [{"name": "one", "passed": False}], "attempted": True}
    record = {"status": "graded", "lab": "00", "verdicts": [verdict]}
    monkeypatch.setattr(worker.Worker, "mark", lambda *_, **__: (record, "{}"))
    (tmp_path / "class/ana.ipynb").unlink()
    assert "bo, lab 00: was 3 of 3, and is now 0 of 3." in cli("grade", tmp_path / "class", "--out", out)[1]
    assert [row["flags"] for row in table(out / "gradebook.csv") if row["score"]] == ["edition-0.1.0", "", ""]


def test_0_2_0_reads_its_tables_in_the_encodings_that_it_guessed(tmp_path, cli):
    out = released.unpack("0.2.0/grades", tmp_path) / "grades"
    before = contents(out)
    assert cli("grade", "--out", out)[0] == 0
    after = contents(out)
    assert after["adjustments.original.csv"] == before["adjustments.csv"]
    assert "très bien" in after["adjustments.csv"].decode() and "Müller".encode("cp1252") in after["upload.csv"]
    assert all(after[name] == before[name] for name in ("upload.csv", "totals.csv"))
    assert len(after["unmarked.csv"].splitlines()) == len(before["unmarked.csv"].splitlines())
    assert "Commonest mistakes" in after["index.html"].decode()  # Its cases were stored without kinds.


def test_an_interrupted_upgrade_is_finished_by_the_next_run(tmp_path, cli, monkeypatch):
    out = released.unpack("0.1.0/grades", tmp_path) / "grades"
    then = table(out / "gradebook.csv")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(term, "write", lambda *_: 1 / 0)
        grades.upgrade(out)
    cli("grade", "--out", out)
    assert_same_grades(then, table(out / "gradebook.csv"))
    assert records.read_settings(out / "records" / grades.ORIGINALS / "settings.json")["format_version"] == 1


def test_a_folder_of_a_newer_labkit_is_left_alone(tmp_path, cli):
    settings = save(tmp_path / "records/settings.json", {"format_version": 99, "seed": 1})
    status, _, said = cli("grade", "--out", tmp_path)
    assert status == 2 and "newer labkit" in said and json.loads(settings.read_text())["format_version"] == 99
