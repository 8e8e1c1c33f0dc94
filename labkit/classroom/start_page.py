"""Write the page that JupyterLab opens on. It lists the labs in a student's folder, and the progress in each."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit import files, labs
from labkit.checks import progress as checked
from labkit.checks.verdicts import shown_in
from labkit.classroom import edition, reading
from labkit.errors import UserError

NAME = "00_START_HERE.md"
_PAGE = """# Distributed LLM fine-tuning

{notice}{next_step} Run a cell with **Shift+Enter**, and run each check below your answer. Close a lab's tab when you leave it: that ends its kernel,
and frees its memory. Reload the browser's page to see your progress move.

| lab | its question | hours | exercises passed | written answers |
| --- | --- | --- | --- | --- |
{rows}

An exercise counts as passed if it passed its last check, and your saved notebook still holds the code that was checked.
If you change that code, run the check again. This table is not your grade: the last section of each lab says how to get
your grade, and how to hand in. Each lab's opening says which other labs it needs.

## When you are stuck

1. Read what the check says. It names your mistake, or it shows a failing case that you can work through by hand.
2. Open the hints below the check. There are three, and each tells you more than the one before.
3. Put `print` calls into your answer, and run the check again. It shows what each rank printed.
4. Run `labkit.solution("NAME")`, with the exercise's name, to see the worked answer. In a class, this works only after
   your instructor has released the solutions.
5. Go on with the lab, and come back later. The lab still runs when an exercise is unfinished.
"""
_NOTICE = """**Some of your notebooks are out of date.** Close their tabs, open a terminal (File > New > Terminal), and run `labkit update`.
It brings in the new text and exercises, and keeps your answers.

"""


@dataclass
class Progress:
    passed: int
    to_check_again: int  # These have passed, but perhaps with other code than the notebook holds now.
    exercises: int
    written: int
    questions: int
    is_out_of_date: bool

    @property
    def is_complete(self) -> bool:
        return self.passed == self.exercises and self.written == self.questions


def progress_of(path: Path, lab: labs.Lab) -> Progress | None:
    """Return how far the student has got in a notebook, or None if the file cannot be read."""
    try:
        notebook = reading.read(path, whole=True)
        verdicts = shown_in(notebook.cells)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not any(cell.source for cell in notebook.cells):
        return None
    exercises = {name: cell.source for cell in notebook.cells if (name := reading.answer_id(cell))}
    code = {checked.fingerprint(cell.source) for cell in notebook.cells if cell.cell_type == "code"}
    last_checks = checked.read(path.parent, lab, exercises)
    passed = {name for name, check in last_checks.items() if check.holds_for(exercises[name], code)}
    has_passed = {verdict.exercise: verdict.passed for verdict in verdicts}
    has_passed |= {name: check.passed for name, check in last_checks.items()}
    to_check_again = [name for name in exercises if has_passed.get(name) and name not in passed]
    answers = [cell.source.strip() for cell in notebook.cells if reading.written_id(cell)]
    written = [answer for answer in answers if answer not in ("", reading.WRITTEN)]
    is_out_of_date = edition.is_out_of_date(notebook, reading.read(lab.notebook))
    return Progress(len(passed), len(to_check_again), len(exercises), len(written), len(answers), is_out_of_date)


def text(folder: Path) -> str:
    rows = []
    unfinished = []
    notice = ""
    for lab in labs.everything().values():
        path = folder / lab.notebook.name
        if not path.is_file():
            continue
        title, question, hours = _opening(lab)
        link = f"[{title}]({path.name})"
        progress = progress_of(path, lab)
        if progress is None or not progress.is_complete:
            unfinished.append(link)
        if progress is None:
            rows.append(f"| {link} | {question} | {hours} | the file cannot be read | |")
            continue
        if progress.is_out_of_date:
            link += " **(out of date)**"
            notice = _NOTICE
        exercises = _share(progress.passed, progress.exercises)
        if progress.to_check_again:
            exercises += f", and {progress.to_check_again} to check again"
        answers = _share(progress.written, progress.questions)
        rows.append(f"| {link} | {question} | {hours} | {exercises} | {answers} |")
    next_step = f"**Next: {unfinished[0]}.**" if unfinished else "**You have finished every lab here.**"
    return _PAGE.format(notice=notice, next_step=next_step, rows="\n".join(rows))


def _share(done: int, of: int) -> str:
    return f"**✓ all {of}**" if done == of > 0 else f"{done} of {of}"


def _opening(lab: labs.Lab) -> tuple[str, str, str]:
    """Return a lab's title, its question and the hours that it takes, from its first cell."""
    source = reading.read(lab.notebook).cells[0].source.strip()
    question = re.search(r"^\*\*(.+)\*\*$", source, re.M)
    hours = re.search(r"It takes:\* (\d+) hour", source)
    title = source.splitlines()[0].lstrip("# ").removeprefix("Lab ")
    return title, question[1] if question else "", hours[1] if hours else ""


def write(folder: Path) -> None:
    files.write_keeping_edits(folder / NAME, text(folder))


def after_save(os_path: str, contents_manager: Any, **_: Any) -> None:
    """Write the page again. Jupyter's server calls this after a save, and reports any error as a failed save."""
    path = Path(os_path)
    if path.suffix == ".ipynb" and path.parent.samefile(contents_manager.root_dir):
        with contextlib.suppress(OSError, UserError):
            write(path.parent)
