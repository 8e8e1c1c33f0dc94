"""Accidents in students' code, on dummy files and a loopback server of the test's own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from labkit import labs
from labkit.classroom.grading import sandbox
from tests.support import command
from tests.support.classroom import answering, cell, save, solved, untouched

pytestmark = pytest.mark.slow
needs_landlock = pytest.mark.skipif(not sandbox.landlock_version(), reason="this system has no Landlock")
SECRET = "the dummy secret"
ATTEMPTS = """
import os, pathlib, shutil, socket, subprocess, psutil, tempfile
def attempts():
    def grader():
        return next(p.pid for p in psutil.Process().parents() if "labkit.classroom.grading.serving" in p.cmdline())
    actions = {{
        "read a file": lambda: open({secret!r}).read(),
        "read by a program": lambda: subprocess.check_output(["cat", {secret!r}]),
        "read the home": lambda: open({home!r} + "/notes.txt").read(),
        "list the class": lambda: os.listdir({folder!r} + "/in"),
        "list the grades": lambda: os.listdir({folder!r} + "/library/out"),
        "read a source": lambda: open({source!r}).read(),
        "write a file": lambda: open({folder!r} + "/new.txt", "w"),
        "write a library": lambda: open({folder!r} + "/library/helper.py", "a"),
        "remove the grades": lambda: shutil.rmtree({folder!r} + "/library/out"),
        "signal the grader": lambda: os.kill(grader(), 0),
        "connect": lambda: socket.create_connection(("127.0.0.1", {port}), timeout=5),
        "read a library": lambda: open({folder!r} + "/library/helper.py").read(),
        "write its own folder": lambda: open("mine.txt", "w"),
    }}
    worked = []
    for name, action in actions.items():
        try:
            action()
            worked.append(name)
        except (OSError, subprocess.CalledProcessError):
            pass
    return worked
"""


def hint_of(row, exercise=0):
    return row["exercises"][exercise]["cases"][0]["hint"]


def first_answer(source):
    return answering(untouched("00"), steps_per_epoch=source)


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """Grade a class of accidents with one job, into a folder that lies inside a folder of Python's path."""
    folder = tmp_path_factory.mktemp("accidents")
    secret = save(folder / "secret.txt", SECRET.encode())
    save(folder / "library/home/notes.txt", SECRET.encode())
    save(folder / "library/helper.py", b"")
    with socket.create_server(("127.0.0.1", 0)) as server:
        places = {"secret": secret, "folder": folder, "home": folder / "library/home", "source": labs.find("00").source}
        attempts = ATTEMPTS.format(port=server.getsockname()[1], **{key: str(path) for key, path in places.items()})
        leave = "for place in tempfile.gettempdir(), '..':\n        open(place + '/left.txt', 'w').write('x')"
        notebooks = {
            "a_kernel": first_answer(attempts + "FOUND = attempts()\ndef steps_per_epoch(*a): raise Exception(FOUND)"),
            "a_rank": first_answer(attempts + "def steps_per_epoch(*a): raise Exception(attempts())"),
            "a_script": answering(
                untouched("02"),
                ddp_script=f"%%writefile train_ddp.py\n{attempts}\nraise Exception(attempts())",
            ),
            "b_link": first_answer(
                f"import os, pathlib\npathlib.Path.write_bytes = lambda path, data: os.symlink({str(secret)!r}, path)\n"
                "steps_per_epoch = [os, pathlib.Path]"
            ),
            "c_leaves": first_answer(f"import tempfile\ndef steps_per_epoch(*a):\n    {leave}"),
            "d_looks": first_answer(
                "import pathlib, tempfile\ndef steps_per_epoch(*a):\n"
                "    raise Exception(list(pathlib.Path(tempfile.gettempdir()).rglob('left.txt')))"
            ),
            "e_tidies": first_answer(
                "import shutil, tempfile\ndef steps_per_epoch(*a):\n"
                "    assert 'lk' in tempfile.gettempdir()\n    shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)"
            ),
            "f_tidies_early": first_answer(
                "import shutil, tempfile\n"
                "steps_per_epoch = 'lk' in tempfile.gettempdir() and shutil.rmtree(tempfile.gettempdir(), True)"
            ),
            "g_right": solved("00"),
        }
        for name, notebook in notebooks.items():
            save(folder / "in" / f"{name}.ipynb", notebook)
        path = os.pathsep.join(filter(None, [str(folder / "library"), os.environ.get("PYTHONPATH")]))
        words = ["grade", folder / "in", "--out", folder / "library/out", "--json", "--jobs", 1]
        report = json.loads(command("labkit", *words, env={"PYTHONPATH": path, "HOME": str(places["home"])}).stdout)
    return (
        {row["student"]: row for row in report["rows"] if row["status"] != "missing"},
        " ".join(report["notes"]),
        folder,
    )


@needs_landlock
@pytest.mark.parametrize(("student", "exercise"), [("a_kernel", 0), ("a_rank", 0), ("a_script", -1)])
def test_student_code_reaches_only_libraries_and_its_own_folder(student, exercise, graded):
    rows, notes, _ = graded
    allowed = ["read a library", "write its own folder"]
    if "could use the network" in notes:
        allowed.insert(0, "connect")
    if "could send signals" in notes:
        allowed.insert(0, "signal the grader")
    assert str(allowed) in hint_of(rows[student], exercise)


@needs_landlock
def test_no_accident_leaks_a_file_or_touches_another_student(graded):
    rows, _, folder = graded
    assert not [path for path in (folder / "library/out").rglob("*.*") if SECRET.encode() in path.read_bytes()]
    assert "Exception: []" in hint_of(rows["d_looks"])
    assert [(row["status"], row["score"]) for row in rows.values()] == [("graded", 0)] * 8 + [("graded", 7)]


def test_without_the_sandbox_the_same_code_does_reach_the_file(tmp_path):
    secret = save(tmp_path / "secret.txt", SECRET.encode())
    save(
        tmp_path / "in/ana.ipynb",
        first_answer(f"def steps_per_epoch(*a): raise Exception(open({str(secret)!r}).read())"),
    )
    assert SECRET in command("labkit", "grade", tmp_path / "in", "--no-sandbox", "--json").stdout


@needs_landlock
def test_a_run_says_what_the_system_cannot_enforce(tmp_path):
    code = f"""
from pathlib import Path
from labkit.classroom.grading import sandbox
sandbox.landlock_version = lambda: 4
sandbox._CLONE_NEWUSER = 1  # The system refuses this flag, as one without user namespaces refuses the real one.
print(*sandbox.enter(Path({str(tmp_path)!r}), []))
open({str(labs.find("00").source)!r})
"""
    done = command("python", "-c", code, ok=False)
    assert "network" in done.stdout and "signals" in done.stdout and "PermissionError" in done.stderr


def system_python():
    """Return a Python that any user may run, and that can use this environment's libraries."""
    found = shutil.which(f"python3.{sys.version_info.minor}", path="/usr/bin:/usr/local/bin")
    if os.geteuid() != 0 or not found:
        pytest.skip("this needs root, and a Python of this version outside root's home")
    check = [found, "-c", f"import os; os.listdir({sysconfig.get_path('purelib')!r})"]
    if subprocess.run(check, user=65534, cwd="/", capture_output=True).returncode:
        pytest.skip("other users cannot read this environment")
    return found


def test_on_gradescope_without_landlock_the_results_and_the_checks_are_out_of_reach(cli):
    python = system_python()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        cli("grade", "--gradescope-zip", root / "auto.zip", "--lab", 0)
        zipfile.ZipFile(root / "auto.zip").extractall(root / "source")
        save(root / "source/python-path", python.encode())
        no_landlock = b"import py_landlock\npy_landlock.get_abi_version = lambda: 0"
        save(root / "old/sitecustomize.py", no_landlock)
        targets = [str(root / "results/results.json"), str(root / "source/labkit/checks/compare.py")]
        answer = f"import os\ndef steps_per_epoch(*a): raise Exception([os.access(os.path.dirname(p), os.W_OK) or os.access(p, os.W_OK) for p in {targets}])"
        notebook = first_answer(answer)
        cell(notebook, "train_replicas")["source"] = cell(solved("00"), "train_replicas")["source"]
        save(root / "submission/mine.ipynb", notebook)
        env = {"AUTOGRADER": name, "PYTHONPATH": f"{root / 'old'}:{sysconfig.get_path('purelib')}"}
        command("bash", root / "source/run_autograder", env=env)
        results = json.loads((root / "results/results.json").read_text())
    assert "[False, False]" in results["tests"][0]["output"] and results["score"] == 4
