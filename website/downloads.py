"""Put the course itself on the site, as a zip and as a wheel, and write the commands that install it.

Both are made from a release, which has no answers.
"""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

import labkit
from labkit import labs

FOLDER = f"labkit-{labkit.__version__}"  # that the zip unpacks to
ZIP = f"{FOLDER}.zip"
WHEEL = f"{FOLDER}-py3-none-any.whl"


def write(site: Path) -> None:
    """Write the zip and the wheel into this folder."""
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, FOLDER)
        # In a process of its own, because the planner's page gets every module of labkit that this process imports.
        _run_module("labkit.classroom.release", str(release), cwd=labs.ROOT)
        shutil.make_archive(str(site / FOLDER), "zip", root_dir=scratch, base_dir=FOLDER)
        _run_module("hatchling", "build", "--target", "wheel", "--directory", str(site), cwd=release)


def _run_module(module: str, *words: str, cwd: Path) -> None:
    done = subprocess.run([sys.executable, "-m", module, *words], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{module} failed:\n{done.stdout}{done.stderr}")


def parts_of_front_page(address: str, repository: str) -> dict[str, str]:
    """Return the front page's parts on installing. `address` is the site's own, and either address may be empty."""
    from_zip = [f"python3 -m zipfile -e {ZIP} .", f"cd {FOLDER}", "make lab"]
    install = f'pip install "./{WHEEL}[sharding]"'
    from_wheel = ["python3 -m venv .venv", "source .venv/bin/activate", install, "labkit lab work"]
    return {
        "zip": f'<a href="{ZIP}" download>{ZIP}</a>',
        "wheel": f'<a href="{WHEEL}" download>wheel</a>',
        "from_zip": _commands("from-zip", ZIP, from_zip, address),
        "from_wheel": _commands("from-wheel", WHEEL, from_wheel, address),
        "on_colab": _commands("on-colab", WHEEL, [f"%{install}"], address, program="!curl"),
        "from_repository": _from_repository(repository),
    }


def _commands(name: str, file: str, lines: list[str], address: str, program: str = "curl") -> str:
    """Return commands that fetch a file from the site, and then use it. They work with or without an address.

    Without an address, a sentence with a link takes the place of the first command. When a server shows the page,
    static/install.js knows the address, and puts that command in.
    """
    fetch = ""
    by_hand = ""
    if address:
        fetch = f"{program} -fLO {shlex.quote(address.rstrip('/') + '/' + file)}\n"
    else:
        link = f'<a href="{file}" download>{file}</a>'
        by_hand = f'<p class="by-hand">First download {link}, and put it in the folder where the commands run.</p>'
    first = f'<span data-file="{file}" data-program="{program}">{escape(fetch)}</span>'
    others = escape("\n".join(lines))
    block = f'<div class="highlight-sh" id="{name}"><div class="highlight"><pre>{first}{others}</pre></div></div>'
    return by_hand + block


def _from_repository(repository: str) -> str:
    if not repository:
        return ""
    return (
        "### With the worked answers\n\n"
        f"The [course's repository](<{repository}>) also has the worked answers, the grader's manual and the labs' "
        "sources. Use it if you study alone, or if you teach.\n\n"
        f"```sh\ngit clone {shlex.quote(repository)} labkit-course\ncd labkit-course\nmake lab\n```"
    )
