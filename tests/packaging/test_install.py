"""What students install: the wheel, the sdist, a git URL or a release. None may hold an answer or a mistake."""

import json
import re
import shutil
import sys

import pytest

import labkit
from labkit import labs
from labkit.classroom import release
from tests.support import ROOT, command
from tests.support.answers import exercises_of

SAMPLE = labs.find("collectives")
STRAYS = ["labs/common/worked_answers.py", f"labs/{SAMPLE.name}/my_checks.py", f"labs/{SAMPLE.name}/notes.md"]


def copy_of_the_course(folder):
    for name in ("labkit", "labs", "notebooks", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in STRAYS:  # An instructor may keep any file in a lab's folder.
        (folder / name).write_text("# Not for students.\n")
    return folder


def squeezed(text):
    return "".join(text.split())


def secrets():
    """Return each answer and each mistake, except those so short that a brief or a check may hold the same words."""
    answers = []
    mistakes = []
    for lab in labs.everything().values():
        answers += re.findall(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", lab.source.read_text(), re.S)
        mistakes += (lab.folder / "mistakes.py").read_text().split("],\n")
    return [[text for text in map(squeezed, texts) if len(text) > 80] for texts in (answers, mistakes)]


def text_in(folder):
    texts = []
    for path in folder.rglob("*"):
        if path.suffix == ".ipynb":
            texts += ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]]
        elif path.is_file() and path.suffix not in (".png", ".pyc"):
            texts.append(path.read_text(errors="replace"))
    return squeezed("".join(texts))


def require_only_checks(folder, labs_folder):
    found = {path for path in labs_folder.glob("*/**/*") if path.is_file() and path.suffix != ".pyc"}
    allowed = labs.common_check_files() + [path for lab in labs.everything().values() for path in lab.check_files()]
    assert {path.relative_to(labs_folder) for path in found} == {path.relative_to(labs.FOLDER) for path in allowed}
    assert not (folder / "tests").exists()
    ours, theirs = text_in(labs.FOLDER), text_in(folder)
    for texts in secrets():
        assert len(texts) > 80 and all(text in ours for text in texts)  # The search would find them.
        assert [text for text in texts if text in theirs] == []


def test_a_release_holds_only_the_checks(tmp_path):
    assert release.main([str(tmp_path)]) == 0
    require_only_checks(tmp_path, tmp_path / "labs")


# Runs outside the checkout, with the installed copy first on the path.
USE_A_CHECK = """
import sys, torch.distributed as dist, labkit
from labkit import labs
def right(values):
    totals = values.new_tensor([values.sum(), len(values)])
    dist.all_reduce(totals)
    return totals[0] / totals[1]
assert str(labs.FOLDER).startswith(sys.argv[1])
print(labkit.check("global_mean", right).passed, labkit.check("global_mean", lambda values: values.mean()).passed)
"""


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_holds_only_the_checks_and_works_outside_the_checkout(route, tmp_path):
    clone = copy_of_the_course(tmp_path / "clone")
    site = tmp_path / "site"
    if route == "wheel":
        command("python", "-m", "build", "--outdir", tmp_path / "dist", clone)  # It builds the wheel from the sdist.
        (source,) = (tmp_path / "dist").glob("*.whl")
        shutil.unpack_archive(next((tmp_path / "dist").glob("*.tar.gz")), tmp_path / "sdist")
        (sdist,) = (tmp_path / "sdist").iterdir()
        require_only_checks(sdist, sdist / "labs")
    else:
        for words in ("init -q", "add -A", "-c user.name=t -c user.email=t@example.org commit -qm t"):
            command("git", *words.split(), cwd=clone)
        source = f"git+{clone.as_uri()}"
    command("python", "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source)
    shutil.rmtree(clone)
    require_only_checks(site, site / "labkit/labs")
    assert {path.name for path in site.iterdir()} == {"bin", "labkit", f"labkit-{labkit.__version__}.dist-info"}

    def python(*words):
        return command(sys.executable, *words, cwd=tmp_path, env={"PYTHONPATH": str(site)}).stdout

    assert python("-c", USE_A_CHECK, site).split() == ["True", "False"]
    python("-m", "labkit", "init", "course")
    assert len(list((tmp_path / "course").glob("*.ipynb"))) == len(labs.everything())
    if route == "wheel":
        report = json.loads(python("-m", "labkit", "run", f"course/{SAMPLE.notebook.name}", "--out", "out", "--json"))
        assert report["notebooks"][0]["checks_not_attempted"] == len(exercises_of(SAMPLE))


@pytest.mark.slow
def test_a_lab_is_added_by_copying_one_folder(tmp_path):
    clone = copy_of_the_course(tmp_path / "clone")
    original = labs.find("first_run")
    added = shutil.copytree(clone / "labs" / original.name, clone / "labs/42_my_topic")

    def python(*words, ok=True):
        return command(sys.executable, *words, cwd=clone, env={"PYTHONPATH": str(clone)}, ok=ok)

    python("-m", "labkit.classroom.build", "solved", "solved")
    refusal = python("-c", "import labkit; labkit.check('steps_per_epoch', print)", ok=False).stderr
    assert "Labs 00 and 42 both have an exercise named" in refusal
    for path in added.glob("*.py"):
        path.write_text(re.sub("|".join(exercises_of(original)), r"my_\g<0>", path.read_text()))
    for what in ("notebooks", "solved"):
        python("-m", "labkit.classroom.build", what, what)
    (row,) = json.loads(python("-m", "labkit", "grade", "solved/42_my_topic.ipynb", "--json").stdout)["rows"]
    assert row["lab"] == "42" and row["score"] == row["max_score"] > 0
