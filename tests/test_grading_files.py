"""Names, archives and sheets."""

import io
import types
import zipfile
from pathlib import PurePosixPath

import pytest
from classroom import save, table
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.grading import gradebook, names, sheets, submissions
from labkit.grading.batch import Result
from labkit.grading.names import Owner


@pytest.mark.parametrize(
    ("paths", "owners"),
    [
        (["doejane_123_9001_02_data_parallel.ipynb"], [Owner("doejane", "123", False, 9001)]),
        (["de_la_o_LATE_5_77_my_3_4_lab.ipynb"], [Owner("de_la_o", "5", True, 77)]),
        (["LATE_anon_x7Kq_31_lab.ipynb"], [Owner("anon_x7Kq", "", True, 31)]),
        (["Ana Núñez_42_assignsubmission_file/lab.ipynb"], [Owner("Ana Núñez", "42")]),
        (["all/Bo_Li_43_assignsubmission_file_lab.ipynb"], [Owner("Bo_Li", "43")]),
        (["kim_1_2_work.zip/inner/lab.ipynb"], [Owner("kim", "1", False, 2)]),
        (["ana/01_collectives.ipynb", "ana/02_data_parallel.ipynb"], [Owner("ana")] * 2),
        (["submissions/ana/x.ipynb", "submissions/bo/deep/x.ipynb"], [Owner("ana"), Owner("bo")]),
        (["autumn/ana.ipynb", "autumn/bo {2}.ipynb"], [Owner("ana"), Owner("bo {2}")]),
        (["lab_02_01_final.ipynb"], [Owner("lab_02_01_final")]),
    ],
)
def test_the_student_is_found(paths, owners):
    assert names.owners([PurePosixPath(path) for path in paths], "box") == owners


@given(st.text(max_size=300), st.text(max_size=8))
def test_folder_names_are_safe_and_distinct(one, other):
    name = names.folder_name(one)
    assert name and "/" not in name and not name.startswith(".") and len(name.encode()) < 255
    assert one == other or name.lower() != names.folder_name(other).lower()


@given(st.sampled_from("=+-@\t\r"), st.text())
def test_no_cell_is_a_formula(first, rest):
    assert gradebook.as_text(f"{first}cmd{rest}").startswith("'")


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("name", ["../x.ipynb", "/etc/x.ipynb", "a\\..\\..\\x.ipynb", "C:/x.ipynb"])
def test_a_path_that_leaves_is_refused(name, tmp_path, cli):
    status, _, err = cli("grade", save(tmp_path / "a.zip", zipped({name: "x"})), "--out", tmp_path / "out")
    assert status == 2 and "leaves its folder" in err and not (tmp_path / "out").exists()


def test_a_large_or_cut_archive_is_refused(tmp_path, cli, monkeypatch):
    data = zipped({"a.ipynb": "0" * 10_000})
    assert "not a whole zip" in cli("grade", save(tmp_path / "cut.zip", data[:40]))[2]
    monkeypatch.setattr(submissions, "ARCHIVE_LIMIT", 5000)
    assert "the limit is" in cli("grade", save(tmp_path / "a.zip", data))[2]


def test_one_students_zip_is_opened_or_fails_alone(tmp_path):
    members = {
        "ana_1_1_w.zip": zipped({"lab.ipynb": "inner"}),
        "bo_2_2_w.zip": zipped({"../x": ""}),
        "ana_3_3_x.ipynb": "x",
    }
    with submissions.collect(save(tmp_path / "a.ZIP", zipped(members))) as (first, namesake, bad):
        assert (first.student, first.read(), namesake.student) == ("ana (1)", b"inner", "ana (3)")
        with pytest.raises(UserError, match="leaves its folder"):
            bad.read()


def row(name, lms_id, score, lab="02"):
    file = submissions.Submission(PurePosixPath("x"), 0, 0, bytes, owner=Owner(name, lms_id), student=name)
    return gradebook.Row(
        Result(file, "graded", "", lab, [Verdict("e", [CaseResult("c", i < score) for i in range(4)])])
    )


CANVAS = """Student,ID,SIS User ID,SIS Login ID,Section,Quiz 2 (70),Lab 01 (71),Lab 02 (72),Current Score
    Points Possible,,,,,5.00,4.00,10.00,(read only)
"Doe, Jane",123,007,jd,A,3.00,,,
"Núñez, Ana",124,008,an,A,,,9.00,
"Absent, Al",125,009,aa,A,,,1.00,
"""
MOODLE = """ID-Nummer;Vollständiger Name;Status;Bewertung;Bestwertung;Zuletzt geändert (Bewertung)
Teilnehmer/in42;Ana Núñez;Abgegeben;;100,00;-
Teilnehmer/in43;Bo Li;Abgegeben;;100,00;-
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_canvas_sheet_is_filled_and_scaled(encoding, tmp_path):
    sheet = sheets.Sheet(save(tmp_path / "in.csv", CANVAS.replace("\n", "\r\n").encode(encoding)))
    text, missing = sheet.fill(
        [row("x", "123", 3), row("x", "123", 1, "01"), row("ana nunez", "", 4), row("who", "9", 1)]
    )
    filled = table(save(tmp_path / "out.csv", text.encode()))
    assert [line["Lab 02 (72)"] for line in filled] == ["10.00", "7.50", "10.00", "1.00"]
    assert [filled[1][name] for name in ("Lab 01 (71)", "Quiz 2 (70)", "SIS User ID")] == ["1.00", "3.00", "007"]
    assert missing == ["who"]


def test_a_translated_moodle_sheet_is_filled(tmp_path):
    text, _ = sheets.Sheet(save(tmp_path / "in.csv", MOODLE.encode())).fill([row("Bo Li", "43", 1)])
    assert text.replace("\r", "") == MOODLE.replace("Bo Li;Abgegeben;", "Bo Li;Abgegeben;25,00")


def test_an_unclear_sheet_is_refused(tmp_path):
    with pytest.raises(UserError, match="neither"):
        sheets.Sheet(save(tmp_path / "a.csv", b"a,b,c\n1,x,y\n"))
    with pytest.raises(UserError, match="--column"):
        sheets.Sheet(save(tmp_path / "b.csv", CANVAS.encode())).fill([row("x", "123", 3, "05")])
    assert "3.75" in sheets.Sheet(tmp_path / "b.csv", "quiz 2").fill([row("x", "123", 3, "05")])[0]


def test_a_full_disk_is_one_sentence_and_no_grade(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=1000))
    status, _, err = cli("grade", ROOT / "notebooks/01_collectives.ipynb", "--out", tmp_path)
    assert status == 2 and "disk is full" in err and len(err.splitlines()) == 1
    assert not (tmp_path / "gradebook.csv").exists()
