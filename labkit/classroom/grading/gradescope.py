"""Build Gradescope's autograder, and write the results.json that Gradescope reads."""

from __future__ import annotations

import io
import json
import re
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from labkit import files, labs
from labkit.classroom import handing_out
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.rows import Row
from labkit.errors import UserError

SETUP = """#!/usr/bin/env bash
# Gradescope runs this once, to build the image. AUTOGRADER and LABKIT_PYTHON are for trying it elsewhere.
set -euo pipefail
cd "${AUTOGRADER:-/autograder}/source"
if [ -n "${LABKIT_PYTHON:-}" ]; then
    echo "$LABKIT_PYTHON" > python-path
else
    python=python3
    if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11) or sys.version_info.releaselevel != "final")'; then
        # Ubuntu 22.04 has Python 3.10, and its python3.11 is a release candidate, on which torch does not run.
        python3 -m pip --version || { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y python3-pip; }
        python3 -m pip install --no-cache-dir --target installer 'py-rattler==0.30.0'
        PYTHONPATH=installer python3 get_python.py python
        python=python/bin/python3
    fi
    "$python" -m venv venv
    venv/bin/python -m pip install --no-cache-dir -r requirements.txt
    echo "$PWD/venv/bin/python" > python-path
fi
"$(cat python-path)" -m labkit verify
"""

GET_PYTHON = """# Installs a released Python from conda-forge into a folder, with rattler, which is conda's own library.
import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(folder):
    packages = await solve(["conda-forge"], ["python 3.11.*", "pip"], virtual_packages=VirtualPackage.detect())
    await install(packages, target_prefix=os.path.abspath(folder), show_progress=False)


asyncio.run(main(sys.argv[1]))
"""

RUN = """#!/usr/bin/env bash
set -euo pipefail
root="${{AUTOGRADER:-/autograder}}"
cd "$root/source"
# Without a sandbox, the student's code runs as the user nobody. That user must not change the checks or the results.
mkdir -p "$root/results" && chmod 700 "$root/results"
chmod -R go-w labkit && chmod go-w . "$root"
"$(cat python-path)" -m labkit grade "$root/submission" --lab {lab} --jobs 1 --timeout {seconds:g} {seed} \\
    --gradescope-results "$root/results/results.json"
"""


def write_autograder(zip_path: Path, lab: str, seconds: float, seed: int | None) -> None:
    """Write the zip. It holds this labkit, the checks and the student notebooks, and no answer."""
    if zip_path.exists():
        raise UserError(f"{zip_path} exists already: choose another name.")
    file = io.BytesIO()
    run = RUN.format(lab=lab, seconds=seconds, seed="" if seed is None else f"--seed {seed}")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in {"setup.sh": SETUP, "run_autograder": run, "get_python.py": GET_PYTHON}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
        archive.writestr("requirements.txt", _requirements())
        for name, path in handing_out.package_files().items():
            archive.write(path, name)
        course = labs.common_check_files()
        for each in labs.everything().values():
            course += [each.notebook, *each.check_files()]
        for path in course:
            archive.write(path, f"labkit/{path.relative_to(labs.ROOT)}")
    files.write_atomic(zip_path, file.getvalue())


def _requirements() -> str:
    """Pin the versions that are installed here, so that Gradescope grades as this machine does."""
    lines = []
    for requirement in metadata.requires("labkit") or []:
        name = re.split(r"[^\w.-]", requirement)[0]
        if ("extra" not in requirement or "sharding" in requirement) and name != "jupyterlab":
            try:
                lines.append(f"{name}=={metadata.version(name).partition('+')[0]}\n")
            except metadata.PackageNotFoundError:
                lines.append(f"{name}\n")
    return "".join(lines)


def results(rows: list[Row], problem: str = "") -> str:
    """Return the text of results.json. All the files of a submission are one student's, so the best notebook counts."""
    best = max((row.result for row in rows if row.graded), key=lambda result: result.score, default=None)
    report: dict[str, Any] = {"score": 0, "output_format": "text", "tests": []}
    if any(
        row.status == "error" or row.lacks for row in rows
    ):  # Without a score, Gradescope shows a failed autograder.
        lacking = [f"The autograder lacks {library}." for row in rows for library in row.lacks]
        return json.dumps({"output": " ".join([*(row.notes for row in rows), *lacking])}, indent=1)
    if best is None:
        report["output"] = problem or " ".join(row.notes for row in rows)
        return json.dumps(report, indent=1)
    report.update(score=best.score, output=f"Graded {best.submission.path}. {best.reason}".strip())
    for verdict in best.verdicts:
        test = {
            "name": verdict.exercise,
            "score": tidy(best.score_of(verdict)),
            "max_score": best.points_of(verdict),
            "output": repr(verdict),
            "output_format": "text",
            "visibility": "visible",
        }
        report["tests"].append(test)
    return json.dumps(report, indent=1)
