"""Remember which code passed each check, in a hidden folder beside the notebook. The start page reads it.

A notebook's outputs would not do: the student can clear them, and they stay when the answer is changed.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import json
import linecache
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from labkit import files, formats, labs
from labkit.checks import reach, scaffolds
from labkit.checks.catalogue import Exercise

FOLDER = ".labkit-progress"


@dataclass
class LastCheck:
    passed: bool
    cells: list[str]  # the fingerprint of each of the student's cells that the answer is made of
    scaffold: str  # the fingerprint of the answer's cell as it was handed out

    def holds_for(self, answer_cell: str, saved_cells: set[str]) -> bool:
        """Return whether the answer passed, and the saved notebook still has the code that passed."""
        # The student may have left the answer's cell as it was, and written the answer in another cell.
        has_no_other_answer = fingerprint(answer_cell) in (*self.cells, self.scaffold)
        return self.passed and bool(self.cells) and saved_cells.issuperset(self.cells) and has_no_other_answer


def fingerprint(cell: str) -> str:
    """Return a hash of a cell's code. It ignores comments and layout, and the line that saves a script."""
    from IPython.core.inputtransformer2 import TransformerManager

    if cell.lstrip().startswith("%%writefile"):
        cell = cell.lstrip().partition("\n")[2]
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        cell = ast.dump(ast.parse(TransformerManager().transform_cell(cell)))
    return hashlib.sha256(cell.encode()).hexdigest()[:16]


def note(exercise: Exercise, answer: Any, passed: bool) -> None:
    """Store the result of a check, if it ran in a folder that has the lab's notebook."""
    if not Path(labs.find(exercise.lab).notebook.name).is_file():
        return
    handout = scaffolds.handout(exercise.lab)
    with contextlib.suppress(OSError):  # A folder that cannot be written must not hide the verdict.
        # The lab's own helpers are left out, so that `labkit update` can change them.
        cells = set(map(fingerprint, _cells_of(answer))) - set(map(fingerprint, handout.given_code))
        check = LastCheck(passed, sorted(cells), fingerprint(handout.cells.get(exercise.name, "")))
        text = json.dumps({"format_version": formats.PROGRESS, **asdict(check)})
        files.write_atomic(_path(Path(), exercise.lab, exercise.name), text)


def _cells_of(answer: Any) -> set[str]:
    if isinstance(answer, str | os.PathLike):
        return {Path(answer).read_text(encoding="utf-8-sig")}
    cell_files = {function.__code__.co_filename for function in reach.all_functions(answer)}
    return {"".join(linecache.getlines(file)) for file in cell_files}


def read(folder: Path, lab: labs.Lab, exercises: Iterable[str]) -> dict[str, LastCheck]:
    """Return the last check of each exercise that has had one. A damaged file counts as no check."""
    found = {}
    for name in exercises:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(_path(folder, lab.number, name).read_bytes())
            found[name] = LastCheck(stored["passed"] is True, list(map(str, stored["cells"])), stored["scaffold"])
    return found


def _path(folder: Path, lab: str, exercise: str) -> Path:
    return folder / FOLDER / f"{lab}-{exercise}.json"
