"""Decide how a run confines the students' code, or whether it must refuse to run that code."""

from __future__ import annotations

import os
from pathlib import Path

from labkit.classroom.grading import sandbox
from labkit.classroom.grading.options import Options
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.classroom.grading.worker import Confinement

REFUSAL = (
    "This system cannot confine students' code, because it has no Landlock, so grade a class with the container "
    "recipe in docs/grading.md, or pass --no-sandbox to run that code with your own rights."
)


def choose(
    source: Path | None, out: Path, found: list[Submission], earlier: list[Result], options: Options
) -> Confinement | None:
    """Return the confinement for this run. Return None if the run must not grade any notebook."""
    if options.no_sandbox:
        return Confinement()
    if sandbox.landlock_version():
        private = [Path.home(), out, source, options.sheet, options.roster]
        private += [Path(result.source) for result in earlier if result.source]
        return Confinement(has_sandbox=True, private=tuple({str(path.resolve()) for path in private if path}))
    if options.is_on_gradescope:  # Each submission has a container of its own, in which the grader is root.
        return Confinement(runs_as_nobody=os.geteuid() == 0)

    is_one_notebook = source is not None and source.is_file() and [file.path.name for file in found] == [source.name]
    students = {file.student for file in found} | {result.submission.student for result in earlier}
    return Confinement() if is_one_notebook and len(students) == 1 else None
