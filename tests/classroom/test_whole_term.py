"""A class of 30 over three labs, with the real checks and everything that goes wrong in a term."""

import json
import zipfile

import pytest

from labkit.classroom.grading import sandbox
from tests import released
from tests.support import command
from tests.support.classroom import answering, cell, save, solved, table, untouched

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not sandbox.landlock_version(), reason="it needs the sandbox")]
NAMES = [
    (first, last) for first in ("Ada", "Ben", "Cy", "Dee", "Eli", "Fay") for last in ("Obi", "Roy", "Wu", "Paz", "Kim")
]
POINTS = {"00": 7, "01": 24, "03": 24}
# Most students answer one exercise, which keeps the test short. These are the exercise and its points.
USUAL = {"00": ("steps_per_epoch", 3), "01": ("ring_bytes_sent", 3), "03": ("zero_bytes", 4)}


def right(lab, exercise):
    return "".join(cell(solved(lab), exercise)["source"])


def with_answers(lab, *exercises, **sources):
    return answering(untouched(lab), **{name: right(lab, name) for name in exercises}, **sources)


def usual(lab):
    return with_answers(lab, USUAL[lab][0])


def test_the_sheet_is_right_at_the_end(tmp_path):
    out = tmp_path / "grades"
    uploads = iter(range(1000, 2000))

    def grade(*words, status=0):
        done = command("labkit", "grade", "--out", out, *words, "--jobs", 1, ok=False)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def download(name, notebooks, late=()):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for number, notebook in notebooks.items():
                first, last = NAMES[number]
                owner = f"{last}{first}_{'LATE_' if number in late else ''}{500 + number}".lower()
                archive.writestr(
                    f"{owner}_{next(uploads)}_lab.ipynb", notebook if notebook == "{" else json.dumps(notebook)
                )
        return tmp_path / name

    def adjust(*lines):
        save(out / "adjustments.csv", "\n".join(["student,lab,exercise,score,extension", *lines]).encode())

    lines = ["Student,ID,Section,Lab 0 (1),Lab 1 (2),Lab 3 (3)", "Points Possible,,,10,10,10"]
    lines += [f'"{last}, {first}",{500 + number},A,,,' for number, (first, last) in enumerate(NAMES)]
    sheet = save(tmp_path / "export.csv", "\n".join(lines).encode())
    people = ["Given name,Surname,ID", *(f"{first},{last},{2026000 + n}" for n, (first, last) in enumerate(NAMES))]
    roster = save(tmp_path / "roster.csv", "\n".join(people).encode())
    wanted = {(number, lab): USUAL[lab][1] / POINTS[lab] for number in range(30) for lab in POINTS}

    # Lab 00: an older edition, an accident, a damaged file, and a student who misses the lab.
    notebooks = {number: usual("00") for number in range(30) if number != 3}
    older = released.read("0.1.0/notebooks")["00_first_run.ipynb"]
    notebooks[0] = json.loads(older) if isinstance(older, bytes | str) else older
    tidy = f"import shutil\ndef steps_per_epoch(*a): shutil.rmtree({str(out)!r})"
    notebooks |= {1: with_answers("00", steps_per_epoch=tidy), 2: "{", 4: solved("00")}
    grade(download("lab00.zip", notebooks), "--sheet", sheet, "--roster", roster, "--late-penalty", 10)
    wanted |= {(1, "00"): 0, (2, "00"): 1, (3, "00"): None, (4, "00"): 1}
    by_hand = ["Ada Wu,0,,7"]
    adjust(*by_hand)
    grade()

    # Lab 01: the missed lab 00 comes along, and one mistake stands in an answer that two others call.
    notebooks = {number: usual("01") for number in range(30)} | {3: solved("00")}
    shows_what_it_calls = right("01", "ring_reduce_scatter").replace(
        "    chunks = list",
        "    print(pass_right.__code__.co_names)\n    assert dist.get_world_size() != 3, pass_right.__code__.co_names\n    chunks = list",
    )
    wrong = "def pass_right(x):\n    return x"
    notebooks[5] = with_answers("01", "ring_reduce_scatter", "ring_all_reduce", pass_right=wrong)
    notebooks[6] = with_answers("01", pass_right=wrong, ring_reduce_scatter=shows_what_it_calls)
    notebooks[7] = with_answers("01", pass_right=wrong, ring_reduce_scatter="def ring_reduce_scatter(x): pass_right(x)")
    grade(download("lab01.zip", notebooks, late=[8, 9]))
    wanted |= {(3, "01"): None, (5, "01"): 8 / 24, (6, "01"): 2 / 24, (7, "01"): 0, (8, "01"): 0.9 * 3 / 24}
    pages = {
        name: "".join(path.read_text() for path in out.glob(f"students/{name}-*/01_*"))
        for name in ("Ben_Obi", "Ben_Roy", "Ben_Wu")
    }
    assert "also checked with a correct pass_right" in pages["Ben_Obi"] and "a mistake of its own" in pages["Ben_Wu"]
    assert "irecv&#39;" not in pages["Ben_Roy"] and "irecv'" not in pages["Ben_Roy"]

    # Lab 03, late work for two labs, a download by mistake, and the written answers.
    grade(download("lab03.zip", {number: usual("03") for number in range(29)}))
    grade(download("late.zip", {10: solved("00"), 29: usual("03")}, late=[10, 29]))
    wanted |= {(10, "00"): 0.9, (29, "03"): 0.9 * 4 / 24}
    grade(download("mistake.zip", {11: with_answers("03", zero_bytes="def zero_bytes(*a): return 0")}))
    adjust(*by_hand, "Ben Kim,1,,ten")
    grade("--undo", status=2)
    adjust(*by_hand, "Ben Kim,1,,,14 March", "Ada Kim,0,review_more_gpus,1", "Cy Obi,0,review_more_gpus,2")
    grade("--undo")
    for number in set(range(30)) - {1, 2, 3, 4, 10}:
        wanted[number, "00"] = 3 / 9  # They left the question blank.
    wanted[4, "00"] = 8 / 9

    filled = table(out / "upload.csv")[1:]
    columns = {"00": "Lab 0 (1)", "01": "Lab 1 (2)", "03": "Lab 3 (3)"}
    found = {(number, lab): filled[number][columns[lab]] for number, lab in wanted}
    assert found == {key: "" if share is None else f"{10 * share:.2f}" for key, share in wanted.items()}
    rows = table(out / "gradebook.csv")
    assert sorted((row["student"], row["lab"]) for row in rows) == sorted(
        (f"{first} {last}", lab) for first, last in NAMES for lab in POINTS
    )
