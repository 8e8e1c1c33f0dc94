"""The page that JupyterLab opens on: the labs in a student's folder, and how far each has got."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit import files, labs
from labkit.checks.verdicts import shown_in
from labkit.classroom import reading
from labkit.errors import UserError

NAME = "00_START_HERE.md"
_PAGE = """# Distributed LLM fine-tuning

{next_step} Run a cell with **Shift+Enter**, and run each check below your answer. Close a lab's tab when you leave it: that ends its kernel,
and frees its memory. Reload the browser's page to see your progress move.

| lab | its question | hours | exercises passed | written answers |
| --- | --- | --- | --- | --- |
{rows}

Your progress is read from the checks in each notebook, as you last saved it. It is not your grade:
the last section of each lab says how to get that, and how to hand in.

Everyone starts with labs 00 to 06. After those, each lab's opening says which others it needs.
"""


@dataclass
class Progress:
    passed: int
    exercises: int
    written: int
    questions: int

    @property
    def is_complete(self) -> bool:
        return self.passed == self.exercises and self.written == self.questions


def progress_of(path: Path) -> Progress | None:
    """None if the file is no notebook."""
    try:
        cells = reading.read(path).cells
        saved = json.loads(files.read_text(path, reading.LIMIT), strict=False)["cells"]  # `read` leaves outputs out
        verdicts = shown_in(saved)
    except (UserError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    has_passed = {verdict.exercise: verdict.passed for verdict in verdicts}
    exercises = set(filter(None, map(reading.answer_id, cells)))
    answers = [cell.source.strip() for cell in cells if reading.written_id(cell)]
    written = [answer for answer in answers if answer not in ("", reading.WRITTEN)]
    return Progress(
        len([name for name in exercises if has_passed.get(name)]), len(exercises), len(written), len(answers)
    )


def text(folder: Path) -> str:
    rows, unfinished = [], []
    for handed_out in (lab.notebook for lab in labs.everything().values()):
        if not (folder / handed_out.name).is_file():
            continue
        title, question, hours = _opening(handed_out)
        link = f"[{title}]({handed_out.name})"
        progress = progress_of(folder / handed_out.name)
        if progress is None:
            marks = "the file cannot be read | "
        else:
            marks = f"{_share(progress.passed, progress.exercises)} | {_share(progress.written, progress.questions)}"
        if progress is None or not progress.is_complete:
            unfinished.append(link)
        rows.append(f"| {link} | {question} | {hours} | {marks} |")
    next_step = f"**Next: {unfinished[0]}.**" if unfinished else "**You have finished every lab here.**"
    return _PAGE.format(next_step=next_step, rows="\n".join(rows))


def _share(done: int, of: int) -> str:
    return f"**✓ all {of}**" if done == of > 0 else f"{done} of {of}"


def _opening(path: Path) -> tuple[str, str, str]:
    """A lab's title, its question and its hours, from its first cell."""
    source = reading.read(path).cells[0].source.strip()
    question = re.search(r"^\*\*(.+)\*\*$", source, re.M)
    hours = re.search(r"It takes:\* (\d+) hour", source)
    title = source.splitlines()[0].lstrip("# ").removeprefix("Lab ")
    return title, question[1] if question else "", hours[1] if hours else ""


def write(folder: Path) -> None:
    files.write_keeping_edits(folder / NAME, text(folder))


def after_save(os_path: str, contents_manager: Any, **_: Any) -> None:
    """Jupyter's server calls this. If it raised, the student would be told that their save had failed."""
    path = Path(os_path)
    if path.suffix == ".ipynb" and path.parent.samefile(contents_manager.root_dir):
        with contextlib.suppress(OSError, UserError):
            write(path.parent)
