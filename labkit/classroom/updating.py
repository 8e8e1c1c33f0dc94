"""Bring a student's saved notebook to this edition of its lab, and keep the old file."""

from __future__ import annotations

import os
import pkgutil
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import nbformat

from labkit import files, labs
from labkit.classroom import edition, merging, reading
from labkit.classroom.grading import statements
from labkit.errors import UserError

ORIGINALS = ".before-update"  # The folder is hidden, so the grader does not take an old file for a second notebook.
_IMPORT = re.compile(r"^\s*(?:import (labkit\.[\w.]+)|from (labkit[\w.]*) import \(?([\w, ]*))", re.M)


@dataclass
class Outcome:
    status: Literal["updated", "current", "skipped", "failed"]
    notices: list[str] = field(default_factory=list)  # what the student should know, or do next


def update(path: Path, upgrade: reading.Upgrade) -> Outcome:
    """Update one notebook in place. Any file that is not an out-of-date notebook of a lab is left as it is."""
    try:
        old = upgrade(reading.read(path, whole=True))
    except (UserError, OSError) as error:
        return Outcome("failed", [str(error)])
    lab = labs.everything().get(str(edition.stamp_of(old).get("lab")))
    if lab is None or not edition.given(old):
        return Outcome("skipped", ["It is not the notebook of any lab that is installed here."])
    if edition.is_newer(old):
        return Outcome("failed", [f"It comes from labkit {edition.release_of(old)}: upgrade your labkit first."])
    today = reading.read(lab.notebook, whole=True)
    if not edition.is_out_of_date(old, today):
        return Outcome("current")

    merged, notes = merging.merge(old, today)
    notices = list(_notices(old, merged))
    if notes:
        notices.append(f'Please check {notes} of your cells. To find them, search the notebook for "Note from".')
    original = _replace(path, nbformat.writes(merged) + "\n")
    return Outcome("updated", [*notices, f"The old file is kept as {original}."])


def _replace(path: Path, text: str) -> Path:
    """Write the new notebook, and return where the old one is kept."""
    original = files.free_name(path.parent / ORIGINALS / path.name)
    original.parent.mkdir(exist_ok=True)
    shutil.copy2(path, original)
    saved = path.stat()
    files.write_atomic(path.resolve(), text)
    # Of several copies of a lab, the grader takes the one that was saved last. An update must not change which that is.
    os.utime(path, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    return original


def _notices(old: Any, merged: Any) -> Iterator[str]:
    given_then = edition.given(old)
    given_now = edition.given(merged)
    exercises = [reading.answer_id(cell) for cell in merged.cells if cell.id not in given_then]
    if new_exercises := ", ".join(filter(None, exercises)):
        yield f"New exercises: {new_exercises}."

    own = [cell for cell in _code_cells(merged) if edition.digest(cell.source) not in given_now.values()]
    if lost := sorted(_names(own, "reads") & _names(_code_cells(old), "sets") - _names(_code_cells(merged), "sets")):
        yield (
            f"Your code uses {', '.join(lost)}, which the lab's own cells no longer define or import. "
            "Change that code, or copy the definitions from the old file."
        )
    imports = {name for cell in own for name in _labkit_imports(cell.source)}
    if gone := sorted(name for name in imports if not _exists(name)):
        yield (
            f"Your code imports {', '.join(gone)}, which labkit no longer has under that name. "
            "Change those imports: the lab's own cells and docs/reference.md show today's names."
        )


def _code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def _names(cells: list[Any], use: Literal["reads", "sets"]) -> set[str]:
    """Return the global names that these cells read, or those that they set."""
    found: set[str] = set()
    for cell in cells:
        for statement in statements.split(cell.source, 0):
            found |= getattr(statement, use)
    return found


def _labkit_imports(source: str) -> Iterator[str]:
    """Yield the full name of everything that the code imports from labkit."""
    for module, package, members in _IMPORT.findall(source):
        names = [member.split()[0] for member in members.split(",") if member.strip()]
        if names:
            yield from (f"{package}.{name}" for name in names)
        else:
            yield module or package


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return False
    return True
