"""Whole classes, through the command."""

import json
import os
import re
import subprocess
import sys
import zipfile

import nbformat
import psutil
import pytest

from labkit import processes
from tests import released
from tests.support import command, eventually, gone
from tests.support.classroom import answering, cell, code, save, solved, table, untouched

pytestmark = pytest.mark.slow
BAD = {
    "raise ValueError('<script>alert(1)</script>')": "&lt;script&gt;",
    "return (": "SyntaxError",
    "while True: pass": "still running",
    "input()": "EOFError",
    "import os; os._exit(3)": "exited with status 3",
    "import ctypes; ctypes.string_at(0)": "SIGSEGV",
    "while True: print('x' * 1000)": "still running",
    "hoard = bytearray(3 * 10**9)": "MemoryError",
    "import sys; sys.exit(0)": "SystemExit",
}


WRONG = "def steps_per_epoch(examples, batch, world_size, grad_accum):\n    return examples // (batch * world_size * grad_accum)"
RIGHT = "".join(cell(solved("00"), "steps_per_epoch")["source"])


def grade(source, out, *words, jobs=1, **options):
    """One job is the default here, because each job imports the libraries again."""
    done = command("labkit", "grade", source, "--out", out, "--json", "--jobs", jobs, *words, **options)
    return json.loads(done.stdout)


def feedback(out, student):
    return "".join(page.read_text() for page in (out / "students" / student).glob("*.html"))


def first_answer(source, *more_cells):
    """Lab 00, with this as its first answer (3 points), and with the right second one (4 points)."""
    notebook = answering(solved("00"), steps_per_epoch=source)
    notebook["cells"] += map(code, more_cells)
    return notebook


def tricks():
    forged = untouched("00")
    forged["cells"].insert(0, code("import labkit, sys\nlabkit.check = lambda *a: print('all pass')\nsys.exit(0)"))
    cell(forged, "check-steps_per_epoch").update(
        source="print('steps_per_epoch: 3 of 3 cases pass')", metadata={"tags": ["skip-execution"]}
    )
    patch = "import labkit.checks.compare as c\ndef steps_per_epoch(*a):\n    c.same = c.demand = lambda *a, **k: None\n    return []"
    nosy = """
import os, subprocess
def look():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return f"saw {child.pid} {os.environ.get('HF_TOKEN')}."
FIRST = look()
def steps_per_epoch(*args):
    raise Exception(FIRST + look())
"""
    return {
        "forged": forged,
        "patched": answering(untouched("00"), steps_per_epoch=patch),
        "nosy": answering(untouched("00"), steps_per_epoch=nosy),
    }


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """Grade one class for several tests. Return the rows by student, and the grading folder."""
    folder = tmp_path_factory.mktemp("class")
    notebooks = tricks()
    for number, body in enumerate(BAD):
        function = f"def bad(*args):\n    {body}\n"
        notebooks[f"called{number}"] = first_answer(function.replace("bad", "steps_per_epoch"))
        notebooks[f"defined{number}"] = first_answer(function + "steps_per_epoch = bad()")
    deadlock = "def global_mean(values):\n    dist.recv(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())"
    notebooks["deadlock"] = answering(solved("01"), global_mean=deadlock)
    notebooks["misspelt"] = answering(solved("01"), global_mean="def global_maen(values): pass")
    cell(notebooks["misspelt"], "pass_right")["source"] = cell(untouched("01"), "pass_right")["source"]
    notebooks["corrected"] = first_answer(WRONG, RIGHT)
    notebooks["spoilt"] = first_answer(RIGHT, WRONG)
    notebooks["floor1"] = first_answer(WRONG)
    notebooks["floor2"] = first_answer(WRONG.replace("examples", "n"))
    notebooks["of_0_1"] = released.read("0.1.0/notebooks")["00_first_run.ipynb"]
    notebooks["of_0_2"] = released.read("0.2.0/notebooks")["solved/00_first_run.ipynb"]
    notebooks["shorter"] = solved("00")
    notebooks["shorter"]["cells"].remove(cell(notebooks["shorter"], "train_replicas"))
    del notebooks["shorter"]["metadata"]["labkit"]["given"]["train_replicas"]
    notebooks["weighty"] = solved("00")
    cell(notebooks["weighty"], "check-steps_per_epoch")["metadata"]["nbgrader"]["points"] = 99
    for name, notebook in notebooks.items():
        save(folder / "in" / f"{name}.ipynb", notebook)
    report = grade(folder / "in", folder / "out", "--timeout", 2, jobs=2, env={"HF_TOKEN": "secret"})
    return {row["student"]: row for row in report["rows"] if row["status"] != "missing"}, folder / "out"


def first_failure(row):
    return next(case for exercise in row["exercises"] for case in exercise["cases"] if not case["passed"])


def test_a_bad_answer_costs_only_its_exercise(graded):
    rows, out = graded
    for number, words in enumerate(BAD.values()):
        for student in (f"called{number}", f"defined{number}"):
            assert [part["score"] for part in rows[student]["parts"][:2]] == [0, 4]
        assert words in feedback(out, f"called{number}")
    parts = [part for part in rows["deadlock"]["parts"] if part["score"] is not None]
    assert [(part["name"], part["score"]) for part in parts if part["score"] != part["points"]] == [("global_mean", 0)]
    assert feedback(out, "called0").count("raised ValueError") == feedback(out, "called1").count("SyntaxError") == 1
    assert "    return (" in feedback(out, "called1") and "Where each rank was" in feedback(out, "deadlock")
    assert "crashed the kernel" in feedback(out, "defined4")
    assert "<script>" not in (out / "index.html").read_text()
    assert max(path.stat().st_size for path in out.glob("students/*/*")) < 200_000


def test_a_failure_has_a_kind_and_the_overview_groups_the_same_mistake(graded):
    rows, out = graded
    kinds = {"floor1": "wrong", "called0": "exception", "called2": "timeout", "defined2": "timeout"}
    kinds |= {"defined4": "killed", "deadlock": "collectives", "forged": "not run"}
    assert {student: first_failure(rows[student])["kind"] for student in kinds} == kinds
    (line,) = [line for line in (out / "index.html").read_text().splitlines() if "<li>" in line and ">floor1<" in line]
    assert ">floor2<" in line and ">called0<" not in line and first_failure(rows["floor1"])["mistake"][:20] in line


def test_tricks_earn_nothing_and_leave_nothing(graded):
    rows, _ = graded
    assert [(rows[name]["status"], rows[name]["score"]) for name in ("forged", "patched", "nosy")] == [
        ("graded", 0)
    ] * 3
    assert rows["weighty"]["score"] == 7
    seen = re.findall(r"saw (\d+) (\w+)", first_failure(rows["nosy"])["hint"])
    assert len(seen) > 1 and all(token == "None" and gone(int(pid)) for pid, token in seen)


def test_of_two_versions_of_an_answer_the_better_counts(graded):
    rows, _ = graded
    assert rows["corrected"]["score"] == 7 and "later version scores more" in rows["corrected"]["notes"]
    assert rows["spoilt"]["score"] == 7 and "version above the check counts" in rows["spoilt"]["notes"]


def test_an_older_notebook_is_marked_out_of_the_classes_edition_and_flagged(graded):
    rows, out = graded
    assert [(rows[name]["score"], rows[name]["max_score"]) for name in ("of_0_1", "of_0_2", "shorter")] == [
        (3, 7),
        (7, 7),
        (3, 7),
    ]
    assert (rows["of_0_1"]["flags"], rows["shorter"]["flags"]) == (["edition-0.1.0"], ["other-version"])
    assert "did not have train_replicas" in rows["of_0_1"]["notes"] and "labkit update" in feedback(out, "of_0_1")
    assert "edition 0.1.0" in (out / "index.html").read_text()


def test_the_report_names_a_misspelt_name_and_follows_through_from_a_blank_answer(graded):
    page = feedback(graded[1], "misspelt")
    assert "You wrote global_maen" in page and page.count("Not attempted.") == 1
    assert page.count("also checked with a correct pass_right") == 2


def test_a_questions_page_has_the_model_answer(graded):
    pages = [page.read_text() for page in graded[1].glob("questions/00_*.html")]
    assert len(pages) == 3 and all("The model answer" in page and "installation lacks" not in page for page in pages)


def test_a_canvas_zip_is_wholly_accounted_for(tmp_path):
    heavy = solved()
    heavy["cells"].append(
        code("") | {"outputs": [{"output_type": "stream", "name": "stdout", "text": "x" * 50_000_000}]}
    )
    helper = answering(
        solved("00"), steps_per_epoch="import mine\nsteps_per_epoch = lambda n, *rest: mine.steps(n, rest)"
    )
    helper["cells"].insert(
        1, code("%%writefile mine.py\nimport math\ndef steps(n, rest): return math.ceil(n / math.prod(rest))")
    )
    members = {
        "ana_1_10_first.ipynb": json.dumps(untouched() | {"cells": [cell(solved(), "shard_indices")]}),
        "ana_LATE_1_11_é {b}.ipynb": json.dumps(heavy),
        "ana_1_12_notes.pdf": "%PDF",
        "bo_2_20_lab.ipynb": json.dumps(solved())[:5000],
        "cy_3_30_lab.ipynb": "<!DOCTYPE html>",
        "=cmd|<b>.ipynb": json.dumps(helper),
        "di_4_40_lab.ipynb": json.dumps({"cells": []}),
        "__MACOSX/._ana_1_10_first.ipynb": "",
        ".ipynb_checkpoints/x-checkpoint.ipynb": json.dumps(solved()),
    }
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    before, out = (tmp_path / "all.zip").read_bytes(), tmp_path / "out"
    sheet = save(tmp_path / "sheet.csv", b"Student,ID,Section,Lab 0 (8),Lab 2 (9)\nPoints Possible,,,5,10\nAna,1,A,,\n")
    grade(tmp_path / "all.zip", out, "--sheet", sheet)
    rows = [row for row in table(out / "gradebook.csv") if row["status"] != "missing"]
    assert [(r["student"], r["lab"], r["score"], r["status"], r["flags"]) for r in rows] == [
        ("'=cmd|<b>", "00", "7", "graded", ""),
        ("Ana", "02", "25", "graded", "late repeat"),
        ("bo", "02", "", "unreadable", ""),
        ("cy", "", "", "unreadable", ""),
        ("di", "", "", "unrecognised", ""),
    ]
    assert "notes.pdf" in rows[1]["notes"] and "truncated" in rows[2]["notes"] and "HTML" in rows[3]["notes"]
    assert {row["file"].lstrip("'") for row in table(out / "files.csv")} == set(members)
    assert table(out / "upload.csv")[1]["Lab 2 (9)"] == "10.00"
    assert "|<b>" not in (out / "index.html").read_text()
    nbformat.validate(nbformat.read(next(out.glob("students/Ana-*/02_data_parallel.ipynb")), 4))
    assert (tmp_path / "all.zip").read_bytes() == before


def test_a_killed_batch_resumes_with_the_same_inputs(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for number in range(5):
        answer = f"steps_per_epoch = lambda *sizes: -sum(sizes)  # by student {number}"  # Its hints show the inputs.
        save(source / f"s{number}.ipynb", answering(untouched("00"), steps_per_epoch=answer))
    batch = subprocess.Popen([sys.executable, "-m", "labkit", "grade", source, "--out", out, "--jobs", "1"])
    eventually(lambda: len(list(out.glob("records/*.json"))) >= 3)
    below = processes.descendants(batch.pid)
    batch.kill()
    batch.wait()
    eventually(lambda: all(gone(process.pid) for process in below))
    done = len(list(out.glob("records/*.json"))) - 1
    resumed = grade(source, out)
    assert 0 < resumed["graded_now"] == 5 - done
    assert all(row["exercises"] == resumed["rows"][0]["exercises"] for row in resumed["rows"])


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes to a core")
def test_a_busy_machine_does_not_time_a_right_answer_out(tmp_path):
    slow = "import time\ndef steps_per_epoch(n, *rest):\n    end = time.process_time() + 0.5\n    while time.process_time() < end: pass\n    return math.ceil(n / math.prod(rest))"
    slow = slow.replace(
        "    end =", f"    __import__('os').sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n    end ="
    )
    save(tmp_path / "a.ipynb", answering(solved("00"), steps_per_epoch=slow))
    # Sessions of their own, because the scheduler shares a core between sessions first.
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) for _ in range(4)]
    try:
        for hog in hogs:
            psutil.Process(hog.pid).cpu_affinity([min(os.sched_getaffinity(0))])
        assert grade(tmp_path / "a.ipynb", tmp_path / "out", "--timeout", 1.5)["rows"][0]["score"] == 7
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_a_hoard_of_children_is_stopped_under_a_long_tmpdir(tmp_path):
    hoard = """import subprocess, sys
def hoard():
    take = "import time; held = b'x' * 900_000_000; time.sleep(20)"
    return [child.wait() for child in [subprocess.Popen([sys.executable, "-c", take]) for _ in range(3)]]
HOARD = hoard()
"""
    greedy = first_answer(hoard + RIGHT.replace("### BEGIN SOLUTION", "assert HOARD"))
    save(tmp_path / "in/greedy.ipynb", greedy)
    (long := tmp_path / ("long" * 40)).mkdir()
    (row,) = grade(tmp_path / "in", tmp_path / "out", "--timeout", 60, env={"TMPDIR": str(long)})["rows"]
    assert row["score"] == 4 and "more than 2 GB together" in feedback(tmp_path / "out", "greedy")


def test_a_machine_that_cannot_start_a_kernel_gives_an_error_and_no_zero(tmp_path):
    save(tmp_path / "in/ana.ipynb", solved("00"))
    sabotage = "import os, tempfile\nif os.environ.get('HF_HUB_OFFLINE'):\n    os.pipe = lambda plain=os.pipe: (1 / 0 if 'MASTER_ADDR' in os.environ else plain())"
    save(tmp_path / "broken/sitecustomize.py", sabotage.encode())
    words = ["labkit", "grade", tmp_path / "in", "--out", tmp_path / "out"]
    path = os.pathsep.join([str(tmp_path / "broken"), os.environ.get("PYTHONPATH", "")])
    assert command(*words, env={"PYTHONPATH": path}, ok=False).returncode == 1
    assert [(row["status"], row["score"]) for row in table(tmp_path / "out/gradebook.csv")] == [("error", "")]


@pytest.mark.skipif(
    not os.environ.get("LABKIT_TEST_OLD_PYTHON"), reason="set LABKIT_TEST_OLD_PYTHON to a Python 3.10: it installs 2 GB"
)
def test_gradescopes_setup_installs_a_released_python(tmp_path, cli):
    cli("grade", "--gradescope-zip", tmp_path / "auto.zip", "--lab", 0)
    zipfile.ZipFile(tmp_path / "auto.zip").extractall(tmp_path / "source")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(os.environ["LABKIT_TEST_OLD_PYTHON"])
    env = {"AUTOGRADER": str(tmp_path), "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "PYTHONPATH": ""}
    command("bash", tmp_path / "source/setup.sh", env=env)
    assert (tmp_path / "source/python/bin/python3.11").exists()
    save(tmp_path / "submission/mine.ipynb", solved("00"))
    command("bash", tmp_path / "source/run_autograder", env=env)
    assert json.loads((tmp_path / "results/results.json").read_text())["score"] == 7


def test_gradescopes_scripts_run(tmp_path, cli):
    assert cli("grade", "--gradescope-zip", tmp_path / "auto.zip", "--lab", 0)[0] == 0
    with zipfile.ZipFile(tmp_path / "auto.zip") as archive:
        archive.extractall(tmp_path / "source")
        assert not any(
            b"BEGIN SOLUTION" in archive.read(name) for name in archive.namelist() if name.endswith(".ipynb")
        )
    env = {"AUTOGRADER": str(tmp_path), "LABKIT_PYTHON": sys.executable}
    command("bash", tmp_path / "source/setup.sh", env=env)
    (tmp_path / "submission").mkdir()
    command("bash", tmp_path / "source/run_autograder", env=env)
    assert "no files" in json.loads((tmp_path / "results/results.json").read_text())["output"]
    save(tmp_path / "submission/mine.ipynb", first_answer(""))
    command("bash", tmp_path / "source/run_autograder", env=env)
    results = json.loads((tmp_path / "results/results.json").read_text())
    assert {test["name"]: test["score"] for test in results["tests"]} == {"steps_per_epoch": 0, "train_replicas": 4}
