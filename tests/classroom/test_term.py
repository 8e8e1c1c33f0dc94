"""A term in one folder. The checks are stood in for, so that whole terms take a moment: test_grading.py runs real ones."""

import io
import json
import re
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit import labs
from labkit.classroom import reading
from labkit.classroom.grading import assembly, batch, columns, records, references, sandbox, written
from tests.support.classroom import save, solved, table, untouched
from tests.support.term import CANVAS, MOODLE, work

# The folder accumulates


def test_an_extension_and_another_lab_add_to_the_class(course):
    course.grade({"nunezana_1_10_a.ipynb": work(5), "doecy_3_11_a.ipynb": work(10)}, *course.sheet(CANVAS))
    said = course.grade({"nunezana_LATE_1_20_b.ipynb": work(8)})
    assert "Núñez, Ana, lab 01: was 5 of 10, and is now 8 of 10" in said
    course.grade({"libo_2_30_c.ipynb": work(7, "02")}, *course.sheet(CANVAS))
    course.grade(course.folder / "download1")  # which undoes nothing
    assert course.book == ["Doe, Cy 01 10/10", "Li, Bo 02 7/10", "Núñez, Ana 01 8/10 late repeat"]
    assert course.read("upload.csv") == CANVAS.replace("3.00,,", "3.00,8.00,").replace("EX,EX,", "EX,EX,14.00")
    totals = {
        row["student"]: (row["lab 01"], row["lab 02"], row["percent"]) for row in table(course.out / "totals.csv")
    }
    assert list(totals) == ["Doe, Cy", "Núñez, Ana", "Li, Bo", "Absent, Al"] and totals["Li, Bo"] == (
        "missing",
        "7",
        "35",
    )


@pytest.mark.parametrize("name", ["ana.ipynb", "ana/again.ipynb", "ana/again.pdf"])
def test_a_damaged_resubmission_keeps_the_grade_until_it_is_mended(name, course):
    course.grade({"ana.ipynb": work(6), "bo.ipynb": b"{"})
    assert "What to do" in course.read("students/bo/not-graded-*")
    course.grade({name: json.dumps(work(9)).encode()[:-30] if "ipynb" in name else b"%PDF", "bo.ipynb": work(3)})
    assert course.book == ["ana 01 6/10 damaged-resubmission", "bo 01 3/10"]
    assert "What to do" in course.read("students/ana/*.html") and "What to do" not in course.read("students/bo/*.html")
    course.grade({"ana.ipynb": work(9)})
    assert course.book[0] == "ana 01 9/10 repeat"


def test_only_a_changed_notebook_is_graded_again_and_an_edited_table_is_kept(course):
    course.grade({"ana.ipynb": work(5), "bo.ipynb": work(6)}, "--seed", 7)
    save(course.folder / "download1/bo.ipynb", work(9))
    (course.out / "gradebook.csv").write_text("my overrides")
    report = json.loads(course.cli("grade", course.folder / "download1", "--out", course.out, "--json")[1])
    assert (report["graded_now"], report["seed"]) == (1, 7) and course.book == ["ana 01 5/10", "bo 01 9/10 repeat"]
    assert course.read("gradebook.edited-1.csv") == "my overrides"


def test_a_student_who_grades_their_own_notebook_gets_the_report(course):
    said = course.cli("grade", save(course.folder / "mine.ipynb", work(5)))[1]
    assert "second: 1 of 6 cases pass" in said and "Sum, not mean." in said
    assert "1 review questions are marked by hand" in said and "as it was last saved" in said


def test_a_file_that_is_put_back_counts_again(course):
    for score in (4, 9, 4):
        save(course.folder / "class/ana.ipynb", work(score))
        course.grade(course.folder / "class")
        assert course.book[0].startswith(f"ana 01 {score}/10")


def test_one_folder_is_graded_a_lab_at_a_time(course):
    course.grade({"ana/a.ipynb": work(1), "ana/b.ipynb": work(2, "02"), "bo/a.ipynb": work(3)}, "--lab", 1)
    course.grade(course.folder / "download1", "--lab", 2)
    assert course.book == ["ana 01 1/10", "ana 02 2/10", "bo 01 3/10"]
    assert not list(course.out.glob("students/*/not-graded*"))


def test_namesakes_stay_apart_and_moodles_ids_may_change(course):
    course.grade({"kim_1_1_a.ipynb": work(1), "Jo Ng_5_assignsubmission_file/a.ipynb": work(2)})
    course.grade({"kim_2_2_a.ipynb": work(3), "Jo Ng_9_assignsubmission_file/a.ipynb": work(4, "02")})
    assert course.book == ["Jo Ng 01 2/10", "Jo Ng 02 4/10", "kim (1) 01 1/10", "kim (2) 01 3/10"]
    assert not (course.out / "students/kim").exists()
    assert "may be kim (1) or kim (2)" in course.adjust("kim,1,,5", status=2)


def test_a_fault_is_an_error_that_takes_no_grade_away_and_is_retried(course, monkeypatch):
    course.grade({"ana.ipynb": work(5)})
    course.is_broken = True
    course.grade({"bo.ipynb": work(7)}, status=1)
    monkeypatch.setattr(records, "fingerprint", lambda lab: "changed")
    course.grade(course.folder / "download1", "--regrade", status=1)
    assert course.book == ["ana 01 5/10", "bo 01 error"]
    course.is_broken, course.bonus = False, 1
    assert "1 notebooks were graded before" in course.grade()
    assert course.book == ["ana 01 5/10", "bo 01 8/10"]
    assert "was 5 of 10, and is now 6 of 10" in course.grade(None, "--regrade")


def test_a_change_to_any_code_that_a_check_may_use_outdates_a_result(tmp_path, monkeypatch):
    """The package is laid out as in a wheel, with the labs inside it."""
    package = tmp_path / "labkit"
    monkeypatch.setattr("labkit.__file__", str(package / "__init__.py"))
    monkeypatch.setattr(labs, "FOLDER", package / "labs")
    monkeypatch.setattr(labs, "NOTEBOOKS", package / "notebooks")
    save(package / "notebooks/03_ours.ipynb", b"")

    def after_changing(name):
        save(package / name, b"changed")
        return records.fingerprint.__wrapped__("03")

    assert after_changing("labs/03_ours/checks.py") == after_changing("labs/05_other/checks/scripts.py")
    used = ["planner/step.py", "labs/common/checks/a.py", "labs/03_ours/checks/b.py", "notebooks/03_ours.ipynb"]
    assert len({after_changing(name) for name in ["labs/03_ours/checks.py", *used]}) == 5


def test_a_lost_list_of_files_does_not_empty_the_gradebook(course):
    course.grade({"ana.ipynb": work(5)})
    (course.out / "records/term.json").unlink()
    assert "restore it" in course.grade({"bo.ipynb": work(7)}, status=2) and course.book == ["ana 01 5/10"]


def test_two_graders_cannot_share_a_folder(course):
    with records.locked(course.out):
        assert "Another grader" in course.grade({"ana.ipynb": work(5)}, status=2)
    assert not (course.out / "gradebook.csv").exists()


# Sheets


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_only_certain_and_open_cells_change(encoding, course):
    files = {f"x{i}_{i}_{i}_a.ipynb": work(i + 4) for i in (1, 2, 3, 4, 9)}
    said = course.grade(files, *course.sheet(CANVAS, encoding))
    filled = CANVAS.replace("3.00,,", "3.00,5.00,").replace("010,A,,", "010,A,,8.00")
    assert (course.out / "upload.csv").read_bytes() == filled.encode(encoding)
    for words in (
        "'Collectives lab (71)'",
        "Ana: blank becomes 5.00",
        "Bo, lab 01: stays excused",
        "9.75 was typed in",
        "belongs to x9",
    ):
        assert words in said
    assert "9.75 becomes 7.00" in course.grade(None, *course.sheet(CANVAS, encoding), "--overwrite")
    assert (course.out / "upload.csv").read_bytes() == filled.replace("9.75", "7.00").encode(encoding)


def test_our_own_earlier_grade_is_updated_and_a_typed_one_is_not(course):
    course.grade({"a_1_1_a.ipynb": work(5), "b_4_2_a.ipynb": work(5)}, *course.sheet(CANVAS))
    exported = course.read("upload.csv").replace("010,A,,5.00", "010,A,,6")
    course.grade({"a_1_3_a.ipynb": work(9), "b_4_4_a.ipynb": work(9)}, *course.sheet(exported))
    assert course.read("upload.csv") == exported.replace("3.00,5.00", "3.00,9.00")


@pytest.mark.parametrize(
    ("titles", "chosen"),
    [
        (["Quiz 1 (5)", "Collectives lab (6)"], 1),
        (["Lab 10 (1)", "Lab01 (2)", "Lab 1 quiz (3)"], 1),
        (["Homework (1)"], 0),
        (["Quiz 1 (5)"], None),
        (["Lab 2 (1)"], None),
        (["Homework 3 (1)"], None),
        (["Week 1 (5)", "Week 2 (6)"], None),
        (["Lab 1: Data parallel (5)"], None),
        (["Lab 1 (5)", "Collectives report (6)"], None),
    ],
)
def test_a_column_is_taken_only_if_it_is_certain(titles, chosen):
    assert columns.certain_for("01", titles, may_take_the_only_one=True) == (None if chosen is None else titles[chosen])


def test_an_uncertain_column_is_asked_for_once(course):
    course.grade({"a_1_1_a.ipynb": work(5)}, *course.sheet(CANVAS))
    assert "--column" in course.grade({"a_1_2_a.ipynb": work(5, "03")}, *course.sheet(CANVAS), status=2)
    assert len(course.book) == 1
    course.grade(course.folder / "download2", *course.sheet(CANVAS), "--lab", 3, "--column", "lab 2")
    assert "Lab 03 goes into the column 'Lab 2 (72)'" in course.grade(
        {"b_4_3_a.ipynb": work(1, "03")}, *course.sheet(CANVAS)
    )


def test_a_moodle_group_is_not_the_participant_with_its_id(course):
    said = course.grade({"Team Red_7_assignsubmission_file/a.ipynb": work(5)}, *course.sheet(MOODLE))
    assert course.read("upload.csv") == MOODLE.replace("Red;;100,00;Yes", "Red;50,00;100,00;Yes") and "locked" in said
    assert "nothing (1):</b> Student One" in course.read("index.html")
    course.adjust("Student Two,1,,9")
    assert "Two;Submitted;Team Red;90,00" in course.read("upload.csv") and course.read("upload.csv").count("50,00") == 1


def test_a_translated_worksheet_takes_one_lab(course):
    sheet = "ID-Nummer;Vollständiger Name;Status;Bewertung;Bestwertung\nTeilnehmer/in42;Ana Núñez;Ja;;100,00\nTeilnehmer/in43;Bo Li;Ja;;100,00\n"
    course.grade({"Bo Li_9_assignsubmission_file/a.ipynb": work(9, "02")})
    course.grade(
        {"Bo Li_43_assignsubmission_file/a.ipynb": work(1), "Cy_42_assignsubmission_file/a.ipynb": work(2)},
        *course.sheet(sheet),
    )
    assert course.read("upload.csv") == sheet.replace("Li;Ja;", "Li;Ja;10,00")


# Adjustments


def test_adjustments_survive_every_regrade(course, monkeypatch):
    roster = save(
        course.folder / "roster.csv", b"Name,Email\nAna,a@x\nBo,b@x\nCy,c@x\nDi,d@x\nEd,e@x\nFay,f@x\nGus,g@x\n"
    )
    files = {"ana.ipynb": work(2), "bo_LATE_2_2_a.ipynb": work(10), "cy_LATE_3_3_a.ipynb": work(9), "di.ipynb": b"{"}
    course.grade(files, "--roster", roster, "--late-penalty", "25%")
    text = "\ufeffStudent;Lab;Exercise;Score;Extension;Excused;Note\r\nANA;1;first;3,5;;;<b>Close\r\nana;01;second;;;x;\r\n"
    text += "cy;1;;;1 March;;\r\ndi;1;;80%;;;By mail\r\nEd;1;;;;yes;\r\nFay;lab 1;;6;;;\r\nZed;1;;5;;;\r\n"
    (course.out / "adjustments.csv").write_bytes(text.encode())
    wanted = [
        "Ana 01 3.5/4 adjusted",
        "Bo 01 7.5/10 late",
        "Cy 01 9/10 late extension",
        "Di 01 8/10 adjusted",
        "Ed 01 excused",
        "Fay 01 6/10 adjusted",
    ]
    assert "line 8 is not applied" in course.grade() and course.book == wanted
    monkeypatch.setattr(records, "fingerprint", lambda lab: "changed")
    course.grade(course.folder / "download1")
    assert course.book == wanted and course.read("adjustments.csv") == text
    assert "&lt;b&gt;Close" in course.read("students/Ana-*/*.html") and "nothing (1):</b> Gus" in course.read(
        "index.html"
    )


@pytest.mark.parametrize("called", [("101", "102", "103"), ("ao7", "jd1@x.edu", "JD2")])
def test_an_adjustment_finds_a_student_by_the_rosters_id_or_login(called, course):
    """One who handed in under her name, and two namesakes who handed in nothing."""
    people = b"Name,ID,Email\nAda Obi,101,ao7@x.edu\nJo Doe,102,jd1@x.edu\nJo Doe,103,jd2@x.edu\n"
    files = {"Ada Obi.ipynb": work(2), "Ada Obi/b.ipynb": work(5, "02")}
    course.grade(files, "--roster", save(course.folder / "roster.csv", people))
    ada, jo, other_jo = called
    said = course.adjust(f"{ada},1,first,4\n{jo},1,,3\n{other_jo},1,,6\n{other_jo},2,,1")
    assert "not applied" not in said
    totals = [(row["student"], row["lab 01"], row["lab 02"]) for row in table(course.out / "totals.csv")]
    assert totals == [("Ada Obi", "4", "5"), ("Jo Doe (103)", "6", "1"), ("Jo Doe (102)", "3", "missing")]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ana,1,,eleven", "must be a number"),
        ("ana,1,,-1", "must be a number"),
        ("ana,1,,11", "has only 10 points"),
        ("ana,1,frist,1", "did you mean first"),
        ("ana,77,,1", "no lab"),
        ("ana,1,,5\nana,1,,6", "another score"),
        ("ana,1,,5,,yes", "and is excused"),
        ("ana,1,,,,maybe", "yes or empty"),
        ("ana,1,,5,,,,good, but late", "under no header"),
    ],
)
def test_a_bad_adjustment_is_refused_by_its_line(line, words, course):
    course.grade({"ana.ipynb": work(5)})
    said = course.adjust(line, status=2)
    assert words in said and "adjustments.csv, line" in said and course.book == ["ana 01 5/10"]


def test_written_answers_count_once_they_are_marked(course):
    course.grade(
        {"ana.ipynb": work(5, why="<script>"), "bo.ipynb": work(5, why=""), "cy.ipynb": work(5), "di.ipynb": work(5)}
    )
    assert [row["student"] for row in table(course.out / "unmarked.csv")] == ["ana", "cy", "di"]
    page = course.read("questions/01_review_why.html")
    assert "&lt;script&gt;" in page and "<script>" not in page
    course.adjust("ana,1,review_why,1.5,,,,Say why.\ncy,1,review_why,,,,,")
    assert course.book == ["ana 01 6.5/12", "bo 01 5/12", "cy 01 5/10 unmarked", "di 01 5/10 unmarked"]
    assert re.search(r"1.5 of 2 points.*Your instructor says: .*Say why", course.read("students/ana/*.html"))
    overview = course.read("index.html")
    assert "Identical notebooks:</b> cy; di" in overview and "di" not in re.findall(
        r"\w+", course.read("students/cy/*.html")
    )
    assert re.findall(r">(\w+)</a>", overview.partition("<h3>Students</h3>")[2])[:4] == ["ana", "cy", "di", "bo"]


@given(st.sampled_from(["in place", "new cell", "under the question", "blank"]), st.booleans())
def test_a_written_answer_is_found_wherever_it_stands(where, stripped):
    notebook, lab = untouched("01"), assembly.clean("01")
    cells = notebook["cells"]
    place = next(i for i, cell in enumerate(cells) if cell["id"] == lab.written[1].name)
    if where == "in place":
        cells[place]["source"] = "Mine."
    elif where == "new cell":
        cells.insert(place + 1, {"cell_type": "markdown", "source": "Mine."})
    elif where == "under the question":
        cells[place - 1]["source"] = "".join(cells[place - 1]["source"]) + "\n\nMine."
    for cell in cells if stripped else []:
        cell.update(metadata={}, id=None)
    found = written.answers_in(reading.parse(json.dumps(notebook).encode(), "x"), lab.written, lab.hashes)
    assert [answer.text for answer in found] == ["", "" if where == "blank" else "Mine.", ""]


def test_a_solved_notebooks_answers_are_the_model_ones():
    lab = assembly.clean("02")
    found = written.answers_in(reading.parse(json.dumps(solved()).encode(), "x"), lab.written, lab.hashes)
    assert found and all(references.answers("02")[answer.name] in answer.text for answer in found)


# Whole folders, mistaken downloads, and marks that outlive their notebook


def test_an_earlier_lab_inside_a_later_download_changes_no_grade_unless_asked(course):
    course.grade({"ana_1_11_a.ipynb": work(9), "bo_2_12_a.ipynb": work(8)})
    later = {"ana_LATE_1_21_a.ipynb": work(2), "ana_LATE_1_22_b.ipynb": work(7, "02"), "bo_2_23_b.ipynb": work(6, "02")}
    assert "again with --lab 01" in course.grade(later)
    kept = ["ana 01 9/10", "ana 02 7/10 late", "bo 01 8/10", "bo 02 6/10"]
    assert course.book == kept
    course.grade(course.folder / "download2")
    assert course.book == kept
    assert "was 9 of 10, and is now 2 of 10" in course.grade(course.folder / "download2", "--lab", "01")


def test_an_untouched_notebook_that_comes_along_opens_no_lab(course):
    course.grade({"ana/a.ipynb": work(9), "ana/b.ipynb": work(0, "02", "Untouched."), "bo/a.ipynb": work(8)})
    assert course.book == ["ana 01 9/10", "bo 01 8/10"]
    assert [row["percent"] for row in table(course.out / "totals.csv")] == ["90", "80"]


def test_the_last_download_can_be_taken_back(course):
    course.grade({"ana.ipynb": work(9)})
    course.grade({"ana.ipynb": work(2), "bo.ipynb": work(5)})
    assert "was 2 of 10, and is now 9 of 10" in course.grade(None, "--undo")
    assert course.book == ["ana 01 9/10"] and not (course.out / "students/bo").exists()
    course.grade(course.folder / "download2")
    assert course.book == ["ana 01 2/10 repeat", "bo 01 5/10"]


def test_the_newest_notebook_of_a_students_zip_counts(course):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, day, score in [("a.ipynb", 9, 7), ("old/a.ipynb", 1, 2), ("a-Copy1.ipynb", 1, 3)]:
            archive.writestr(zipfile.ZipInfo(name, (2026, 3, day, 0, 0, 0)), json.dumps(work(score)))
    course.grade({"ana_1_11_work.zip": packed.getvalue()})
    assert course.book == ["ana 01 7/10 repeat"]


def test_a_mark_for_replaced_work_is_flagged_until_its_line_changes(course):
    course.grade({"ana.ipynb": work(9), "bo.ipynb": work(9, why="Since.")})
    course.adjust("ana,01,review_why,2,,,,\nbo,01,review_why,2,,,,")
    assert "line 2 still counts" in course.grade(
        {"ana.ipynb": work(9, why="No idea."), "bo.ipynb": work(10, why="Since.")}
    )
    assert course.book == ["ana 01 11/12 repeat old-mark", "bo 01 12/12 repeat"]
    assert "line 2 still counts" in course.grade()
    assert "still counts" not in course.adjust("ana,01,review_why,2,,,,Read again.")


@pytest.mark.parametrize("is_exported_again", [False, True])
def test_a_grade_that_is_taken_back_must_be_cleared_in_the_lms(is_exported_again, course):
    course.grade({"nunezana_1_11_a.ipynb": work(9)}, *course.sheet(CANVAS))
    course.grade({"nunezana_1_12_a.ipynb": work(6, "02")}, *course.sheet(course.read("upload.csv")))
    if is_exported_again:
        course.grade(None, *course.sheet(course.read("upload.csv")))
    (line,) = [line for line in course.grade(None, "--undo").splitlines() if "clear it in the LMS" in line]
    assert line.startswith("Núñez, Ana, lab 02") and "12.00" in line


def test_a_grade_that_only_the_sheet_has_is_named(course):
    said = course.grade({"nunezana_1_11_a.ipynb": work(9)}, *course.sheet(CANVAS))
    assert "Li, Bo, lab 01: has EX in the sheet alone" in said
    assert "was not graded, and is now 7 of 10" in course.adjust('"Absent, Al",01,,7,,,,')
    export = course.read("upload.csv")
    course.adjust("")
    assert "Absent, Al, lab 01: labkit once entered 7.00" in course.grade(None, *course.sheet(export))


def test_moodle_worksheets_tell_their_lab_lateness_and_namesakes(course):
    def worksheet(first):
        return course.sheet(
            "Identifier,Full name,Email address,Status,Grade,Maximum Grade\n"
            f"Participant {first},Li Wu,a@x.edu,Submitted for grading - 2 days late,,10\n"
            f"Participant {first + 1},Li Wu,b@x.edu,Submitted for grading,,10\n"
        )

    def download(first, lab):
        return {f"Li Wu_{first + i}_assignsubmission_file/a.ipynb": work(10 - 2 * i, lab) for i in range(2)}

    course.grade(download(11, "01"), *worksheet(11), "--late-penalty", "10")
    assert "the worksheet of lab 01" in course.grade(download(21, "02"), *worksheet(11), status=2)
    course.grade(course.folder / "download2", *worksheet(21))
    assert [(row["lab 01"], row["lab 02"]) for row in table(course.out / "totals.csv")] == [("9", "9"), ("8", "8")]
    assert "Lab 01's grades have changed too" in course.adjust("Li Wu (12),01,,5,,,,")


def test_adjustments_as_they_get_pasted(course):
    course.grade({"ana.ipynb": work(9)})
    course.adjust("student,lab,exercise,score,extension,excused,late,note\nana,01,first,,,yes,,\nana,01,second,,,yes,,")
    assert course.book == ["ana 01 excused"]
    course.adjust("ana,1,7", header="Spring term\n\nStudent,Lab,Score")
    assert course.book == ["ana 01 7/10 adjusted"]
    assert "decimal comma" in course.adjust("ana,01,,5,5,,,,", status=2)


def test_a_sheet_keeps_its_decimal_mark(course):
    course.grade(
        {"ana_1_11_a.ipynb": work(9)},
        *course.sheet("Student;ID;Quiz (1);Lab 1 (2)\nPoints Possible;;5;5\nAna;1;4,5;\n"),
    )
    assert course.read("upload.csv").endswith("4,5;4,50\n")


def test_a_batch_that_was_stopped_is_remembered(course, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(batch.Batch, "grade", lambda *args, **kwargs: 1 / 0)
        course.grade({"ana.ipynb": work(9)})
    assert "stopped before its end" in course.grade()
    assert "stopped before its end" not in course.grade(course.folder / "download1")


# Editions


def test_a_shorter_notebook_is_marked_out_of_the_classes_edition(course):
    course.grade({"a_1_1_a.ipynb": work(4, why="Shorter."), "b_4_2_a.ipynb": work(6)}, *course.sheet(CANVAS))
    assert course.book == ["Absent, Al 01 6/10", "Núñez, Ana 01 4/10 other-version"]
    assert "3.00,4.00" in course.read("upload.csv")


def test_a_class_that_was_handed_the_shorter_edition_is_marked_out_of_it(course):
    course.grade({"ana.ipynb": work(4, why="Shorter.")})
    assert course.book == ["ana 01 4/10 other-version"]  # One notebook does not show what the class was handed.
    course.grade({"bo.ipynb": work(3, why="Shorter."), "cy.ipynb": work(9)})
    assert course.book == ["ana 01 4/4", "bo 01 3/4", "cy 01 4/4"]
    assert "second is not in the edition that was assigned" in course.read("students/cy/*.html")
    course.grade({"ana.ipynb": work(10), "bo.ipynb": work(10)})  # They have run `labkit update`.
    assert course.book == ["ana 01 4/4 repeat", "bo 01 4/4 repeat", "cy 01 4/4"]
    course.grade(None, "--undo")
    course.grade(None, "--undo")
    course.grade({"cy.ipynb": work(9), "di.ipynb": work(8)})
    assert course.book == ["ana 01 4/10 other-version", "cy 01 9/10", "di 01 8/10"]


def test_the_instructor_can_name_the_assigned_edition(course):
    course.grade({"ana.ipynb": work(4, why="Shorter."), "bo.ipynb": work(3, why="Shorter.")})
    assert "--assigned" in course.grade({f"{name}.ipynb": work(9) for name in ("cy", "di", "ed")})
    handed_out = untouched("01")
    handed_out["metadata"]["labkit"]["given"] |= dict.fromkeys(["first", "second", "review_why"], "")
    course.grade(None, "--assigned", save(course.folder / "lab.ipynb", handed_out))
    assert "--assigned" not in course.grade() and course.book[1:3] == ["bo 01 3/10 other-version", "cy 01 9/10"]


def test_an_upgrade_changes_no_stored_grade_and_no_maximum(course, monkeypatch):
    download = {"ana_1_1_a.ipynb": work(5), "bo_2_2_a.ipynb": work(6)}
    course.grade(download)
    monkeypatch.setattr(records, "fingerprint", lambda lab: "changed")
    course.bonus = 1
    course.added_exercises = [("third", [{"name": "one", "passed": False}])]
    course.grade(download | {"cy_3_3_a.ipynb": work(6)}, "--lab", 1)  # The LMS's download again, with one more.
    assert course.book == ["ana 01 5/10", "bo 01 6/10", "cy 01 7/10"]
    course.grade(None, "--regrade")
    assert course.book == ["ana 01 6/10", "bo 01 7/10", "cy 01 7/10"]


# A score keeps its worth


def test_a_score_for_a_whole_lab_keeps_its_worth_when_the_maximum_grows(course):
    files = {"a_1_1_a.ipynb": work(2, why=""), "c_3_2_a.ipynb": work(5)}
    course.grade(files, *course.sheet(CANVAS))
    overrides = '1,1,,10\n"Absent, Al",1,,5\n'
    course.adjust(overrides)
    before = course.read("upload.csv")
    course.adjust(overrides + "3,1,review_why,1")
    assert course.book == ["Absent, Al 01 6/12 adjusted", "Doe, Cy 01 6/12", "Núñez, Ana 01 12/12 adjusted"]
    assert course.read("upload.csv") == before and "given as 10 of 10" in course.read("students/N*/*.html")
    course.adjust('"Núñez, Ana",1,,10,,,,A note.\n4,1,,3\n3,1,review_why,1')
    assert course.book == ["Absent, Al 01 3/12 adjusted", "Doe, Cy 01 6/12", "Núñez, Ana 01 12/12 adjusted"]


def test_a_score_that_could_be_out_of_two_maxima_is_refused(course):
    course.grade({"ana.ipynb": work(2)})
    assert "'7 of 10' or as '7 of 12'" in course.adjust("ana,1,,7\nana,1,review_why,1", status=2)
    course.adjust("ana,1,,7 of 10\nana,1,review_why,1")
    assert course.book == ["ana 01 8.4/12 adjusted"]


# Downloads that hold several labs


@pytest.mark.parametrize("name", ["{}_{}_{}_a.ipynb", "{}_{}{}_assignsubmission_file/a.ipynb"])
def test_a_missed_lab_in_another_labs_assignment_gets_no_silent_credit(name, course):
    course.grade({name.format("bo", 2, 1): work(9, "00")})
    later = {
        name.format("ana", 1, 2): work(9, "00"),
        name.format("bo", 2, 3): work(8),
        name.format("cy", 3, 4): work(7),
    }
    (line,) = [line for line in course.grade(later).splitlines() if "again with --lab 00" in line]
    assert line.startswith(next(iter(later)))  # The whole path, because only Moodle's folder names the student.
    assert course.whole_book[:2] == ["ana 00 missing", "ana 01 other lab"]
    course.grade(course.folder / "download2", "--lab", 0)
    assert course.whole_book[:2] == ["ana 00 9/10 other-assignment", "ana 01 missing"]
    assert course.book[1:] == ["bo 00 9/10", "bo 01 8/10", "cy 01 7/10"]


@pytest.mark.parametrize("late", ["LATE_", ""])
def test_a_zip_of_late_work_for_two_labs_is_taken_whole(late, course):
    course.grade({"ana_1_1_a.ipynb": work(1), "bo_2_2_a.ipynb": work(2)})
    course.grade({"ana_1_3_a.ipynb": work(3, "02"), "bo_2_4_a.ipynb": work(4, "02")})
    course.grade({f"ana_{late}1_5_a.ipynb": work(8), f"bo_{late}2_6_a.ipynb": work(9, "02")})
    assert [line.split()[2] for line in course.book] == ["8/10", "3/10", "2/10", "9/10"]


def test_a_group_is_remembered_with_the_members_that_it_had(course):
    course.grade({"Team Red_7_assignsubmission_file/a.ipynb": work(5)}, *course.sheet(MOODLE))
    regrouped = MOODLE.replace("Participant ", "Participant 10").replace(
        "One;Submitted;Team Blue", "One;Submitted;Team Red"
    )
    regrouped = regrouped.replace("Two;Submitted;Team Red", "Two;Submitted;Team Blue")
    course.grade({"Team Red_7_assignsubmission_file/b.ipynb": work(8, "02")}, *course.sheet(regrouped))
    course.adjust("Team Red,1,review_why,2\nStudent Four,1,review_why,0")
    assert course.book == [
        "Student Four 01 5/12",
        "Student Four 02 8/10",
        "Student One 02 8/10",
        "Student Three 01 7/12",
        "Student Three 02 8/10",
        "Student Two 01 7/12",
    ]
    assert [row["student"] for row in table(course.out / "unmarked.csv")] == ["Team Red"]


def test_a_change_is_listed_once(course):
    said = course.grade({"a_1_1_a.ipynb": work(5)}, *course.sheet(CANVAS))
    assert "blank becomes 5.00" in said
    for words in ([], course.sheet(CANVAS)):
        said = course.grade({f"d_4_{len(words) + 2}_a.ipynb": work(len(words))}, *words)
        assert "Ana" not in said and f"becomes {len(words)}.00" in said
    assert " is now " not in course.grade(
        None, "--roster", save(course.folder / "r.csv", b"name,id\nAna N,1\nAl A,4\n")
    )


def test_any_error_in_the_term_gives_status_1(course):
    course.grade({"ana.ipynb": work(5)})
    course.is_broken = True
    course.grade({"bo.ipynb": work(7, "02")}, status=1)
    course.grade(None, "--lab", 1, status=1)
    for path in course.out.glob("records/notebooks/*"):
        path.unlink()
    course.is_broken = False
    course.grade(status=1)


def test_without_a_sandbox_a_class_is_refused_and_ones_own_notebook_is_graded(course, monkeypatch):
    monkeypatch.setattr(sandbox, "landlock_version", lambda: 0)
    said = course.grade({"ana.ipynb": work(5), "bo.ipynb": work(6)}, status=2)
    assert "container recipe" in said and "--no-sandbox" in said and len(said.splitlines()) == 1
    assert course.cli("grade", course.folder / "download1/ana.ipynb")[0] == 0
    course.grade(course.folder / "download1", "--no-sandbox")
    course.adjust("ana,1,,7")  # This runs nobody's code.
    course.grade(save(course.folder / "cy.ipynb", work(7)), status=2)
    assert course.book == ["ana 01 7/10 adjusted", "bo 01 6/10"]
