"""Students' names, archives and CSV files."""

import csv
import io
import types
import zipfile
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import UserError
from labkit.classroom.grading import csv_files, names, submissions
from labkit.classroom.grading.names import Owner
from tests.support import ROOT
from tests.support.classroom import save, table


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
    assert csv_files.as_text(f"{first}cmd{rest}").startswith("'")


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


@pytest.mark.slow
def test_a_students_clutter_costs_little_and_only_their_own_note(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(submissions, "_open", lambda file, name: opened.append(name) or zipfile.ZipFile(file))
    own = {"lab.ipynb": "x", "env/pyvenv.cfg": "", "env/share/other.ipynb": "x"} | {
        f"data/{i}.txt": "" for i in range(1000)
    }
    members = {"ana_1_1_w.zip": zipped(own), "bo_2_2_lab.ipynb": "y", "cy/lab.ipynb": "z"}
    members |= {f"cy/.venv/lib/{i}.py": "" for i in range(submissions.FILE_COUNT_LIMIT + 1)}
    with submissions.collect(save(tmp_path / "a.zip", zipped(members))) as found:
        read = [file.read() for file in found if not file.ignored and not file.problem]
    assert [data for data in read if data] == [b"x", b"y", b"z"] and len(found) < 110 and len(opened) == 2
    assert [str(file.path) for file in found if file.ignored] == ["ana_1_1_w.zip/env", "cy/.venv"]


def test_a_full_disk_is_an_error_and_no_grade(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=1000))
    status, _, err = cli("grade", ROOT / "notebooks/01_collectives.ipynb", "--out", tmp_path)
    (row,) = table(tmp_path / "gradebook.csv")
    assert status == 1 and "fault of this machine" in err
    assert (row["status"], row["score"]) == ("error", "") and "is full" in row["notes"]


CELLS = st.text(st.sampled_from('a1 ,;\t"\r\n=é'), max_size=6)


@given(
    st.text(st.sampled_from('a1 ,;\t"\r\n=é'), max_size=60), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
)
def test_any_csv_comes_back_byte_for_byte(tmp_path_factory, text, encoding):
    path = save(tmp_path_factory.mktemp("csv") / "a.csv", text.encode(encoding))
    try:
        read = csv_files.Table(path, encoding.removesuffix("-sig"))
    except UserError as error:
        assert '"' in text and "never closed" in str(error)
    else:
        assert read.to_bytes() == path.read_bytes()


def test_an_open_quotation_mark_does_not_swallow_the_lines_below_it(tmp_path):
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        csv_files.Table(save(tmp_path / "a.csv", b'student,note\nana,"good\nbo,better\n'))


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=4), st.sampled_from(",;\t"))
def test_cells_are_read_as_pythons_csv_wrote_them(tmp_path_factory, lines, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([list("abcdefghijklmnopqrstuvwxyz"), *lines])
    read = csv_files.Table(save(tmp_path_factory.mktemp("csv") / "a.csv", file.getvalue().encode()))
    assert [line.cells for line in read.all_lines[1 : 1 + len(lines)]] == [[c.strip() for c in line] for line in lines]
