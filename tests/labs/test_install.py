import json
import re
import shutil
import subprocess
import sys

import pytest

import labkit
from labkit import labs
from tests.support import ROOT, command


def holders_of_answers(folder):
    marker = re.compile(rb"BEGIN SOLUTION(\n|\\n\",)")  # in a lab's source, or in a notebook's JSON
    return [path for path in folder.rglob("*") if path.is_file() and marker.search(path.read_bytes())]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_holds_no_answer_and_hands_out_labs_that_run(route, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for name in ("labkit", "notebooks", "instructor", "executed", "docs", "tests"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    assert holders_of_answers(clone / "instructor")
    if route == "wheel":
        command("python", "-m", "build", "--outdir", tmp_path / "dist", clone)
        (source,) = (tmp_path / "dist").glob("*.whl")
    else:
        script = "git init -q && git add -A && git -c user.name=t -c user.email=t@example.org commit -qm t"
        subprocess.run(script, shell=True, cwd=clone, check=True)
        source = f"git+{clone.as_uri()}"
    command("python", "-m", "pip", "install", "--no-deps", "--target", site, source)
    shutil.rmtree(clone)
    assert holders_of_answers(site) == []
    for sdist in (tmp_path / "dist").glob("*.tar.gz"):
        shutil.unpack_archive(sdist, tmp_path / "sdist")
        assert holders_of_answers(tmp_path / "sdist") == [] == list((tmp_path / "sdist").glob("*/tests"))
    assert {path.name for path in site.iterdir()} == {"bin", "labkit", f"labkit-{labkit.__version__}.dist-info"}

    def python(*words):
        return command(sys.executable, *words, cwd=tmp_path, env={"PYTHONPATH": str(site)}).stdout

    assert python("-c", "import labkit; print(labkit.__file__)").startswith(str(site))
    python("-m", "labkit", "init", "course")
    assert len(list((tmp_path / "course").glob("*.ipynb"))) == len(labs.everything())
    report = json.loads(python("-m", "labkit", "run", "course/02_data_parallel.ipynb", "--out", "out", "--json"))
    assert report["notebooks"][0]["checks_not_attempted"] == 7
