"""Rosters and sheets, as people really save them."""

import io
import json
import zipfile

import pytest

from tests.support.classroom import save, table
from tests.support.term import work

IN_CANVAS = {"kayamaria_5207_990013_lab.ipynb": work(8)}
IN_MOODLE = {"Maria Kaya_64_assignsubmission_file_lab.ipynb": work(8)}


@pytest.mark.parametrize(
    "text",
    [
        "name,id\nMaria Kaya,31004\nTom Berg,31005\n",
        "name,id\nMaria Kaya,31004\nTom Berg,5207\n",  # The university's number is another student's Canvas id.
        "ID;Name\n5207;Maria Kaya\n5208;Tom Berg\n",
        "Student ID,Student Name\ns1,Maria Kaya\ns2,Tom Berg\n",
        "Surname,Given name\nKaya,Maria\nBerg,Tom\n",
        "FAMILY_NAME\tfirstname\nKaya\tMaria\nBerg\tTom\n",
        "Name,Surname\nMaria,Kaya\nTom,Berg\n",
        "Spring term\n\nName,Section\nMaria Kaya,A\n\nTom Berg,A\nName,Section\nTom Berg,B\n",
        "Maria Kaya\nTom Berg\n",
        "Maria Kaya,mk@example.edu\nTom Berg,tb@example.edu\n",
    ],
)
@pytest.mark.parametrize("files", [IN_CANVAS, IN_MOODLE])
def test_a_roster_gives_each_student_one_row_under_its_name(text, files, course):
    course.grade(files, "--roster", save(course.folder / "class.csv", text.encode()))
    assert course.whole_book == ["Maria Kaya 01 8/10", "Tom Berg 01 missing"]
    assert [row["student"] for row in table(course.out / "files.csv")] == ["Maria Kaya"]
    assert "<h1>Maria Kaya" in course.read("students/Maria*/*.html")


def test_a_name_of_many_words_and_files_named_in_several_ways_are_one_student(course):
    people = save(course.folder / "class.csv", "name;login\nDe la Cruz, Ana María;amc4\n".encode())
    course.grade({"delacruzanamaria_1_1_a.ipynb": work(3)}, "--roster", people)
    course.grade({"amc4.ipynb": work(5)})
    course.grade({"Ana Maria de la Cruz/x.ipynb": work(7, "02")})
    assert course.whole_book == ["De la Cruz, Ana María 01 5/10 repeat", "De la Cruz, Ana María 02 7/10"]


def test_two_accounts_that_fit_one_name_are_not_merged(course):
    people = save(course.folder / "class.csv", b"name\nJo Kim\n")
    said = course.grade({"kimjo_1_1_a.ipynb": work(3), "kimjo_2_2_a.ipynb": work(9)}, "--roster", people)
    assert course.book == ["kimjo (1) 01 3/10", "kimjo (2) 01 9/10"] and "nobody who is certainly kimjo (1)" in said


@pytest.mark.parametrize(
    "text", ["id,email\n1,a@x\n", "Surname,Year\nKaya,2\n", "Nachname,Vorname,Fach\nKaya,Maria,Physik\n"]
)
def test_a_roster_that_cannot_be_read_is_refused_with_the_headers_that_can(text, course):
    said = course.grade(IN_CANVAS, "--roster", save(course.folder / "class.csv", text.encode()), status=2)
    assert "first name and last name" in said


def worksheet(header, first, second):
    return (
        f"Identifier,Full name,Grade,{header}\nParticipant 64,Maria Kaya,,{first}\nParticipant 65,Tom Berg,,{second}\n"
    )


@pytest.mark.parametrize("maxima", [("50.00", ""), ("", "50.00"), ("50", "50.00")])
def test_a_blank_maximum_is_taken_from_the_other_lines(maxima, course):
    course.grade(IN_MOODLE, *course.sheet(worksheet("Maximum Grade", *maxima)))
    assert table(course.out / "upload.csv")[0]["Grade"] == "40.00"


@pytest.mark.parametrize(
    ("sheet", "words"),
    [
        (worksheet("Scale", '"Fail\nPass"', '"Fail\nPass"'), "on a scale"),
        (worksheet("Maximum Grade", "", ""), "how many points"),
        (worksheet("Maximum Grade", "50", "20"), "not one number"),
        (worksheet("Feedback comments", "", ""), "how many points"),
        (worksheet("Last modified", "5", "5"), "how many points"),
        ("Student,ID,Section,Lab 1 (5)\nMaria Kaya,64,A,\n", "how many points"),
    ],
)
def test_a_sheet_whose_points_are_not_certain_is_refused(sheet, words, course):
    assert words in course.grade(IN_MOODLE, *course.sheet(sheet), status=2)
    assert not (course.out / "upload.csv").exists()


@pytest.mark.parametrize(("name", "encoding"), [("王小明", "gbk"), ("山田 花子", "euc_jp"), ("Иван Орлов", "cp866")])
def test_a_name_that_the_zip_garbles_is_matched_by_its_id(name, encoding, course):
    written = f"{name}_64_assignsubmission_file_lab.ipynb".encode(encoding)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("?" * len(written), json.dumps(work(8)))
    download = save(course.folder / "all.zip", packed.getvalue().replace(b"?" * len(written), written))
    course.grade(download, *course.sheet(worksheet("Maximum Grade", 50, 50).replace("Maria Kaya", name)))
    assert table(course.out / "upload.csv")[0]["Grade"] == "40.00" and course.book == [f"{name} 01 8/10"]
