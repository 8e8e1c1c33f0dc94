"""The `labkit grade` command."""

from __future__ import annotations

import argparse
import json
import sys
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit import files, labs, machine
from labkit.arguments import encoding, integer, positive, print_json
from labkit.errors import UserError

if TYPE_CHECKING:
    from labkit.classroom.grading.api import Grades
    from labkit.classroom.grading.rows import Row


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = -1
    looks_like_a_share = 0 < value < 1 and not text.endswith("%")
    if not 0 <= value <= 100 or looks_like_a_share:
        raise argparse.ArgumentTypeError(f"must be a percentage, such as 10 or 10%, not {text!r}")
    return value


def grade_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    jobs = min(8, machine.usable_cores())
    add("submissions", metavar="SUBMISSIONS", type=Path, nargs="?", help="leave it out to apply DIR/adjustments.csv")
    add("--out", metavar="DIR", type=Path, help="the folder that keeps the term: each run adds to it")
    add("--lab", help="grade only this lab (default: recognise each notebook's)")
    add(
        "--regrade",
        action="store_true",
        help="also grade DIR's earlier notebooks again, where their checks have changed",
    )
    add("--undo", action="store_true", help="take the last download out of DIR again")
    add(
        "--assigned",
        metavar="NOTEBOOK",
        type=Path,
        help="the notebook that you handed out (default: the edition that most students have; kept in DIR)",
    )
    add("--no-sandbox", action="store_true", help="run the students' code with your own rights")
    add("--jobs", type=integer(1, 256), default=jobs, help="notebooks at a time (default: one for each core, up to 8)")
    add(
        "--timeout",
        metavar="S",
        type=positive,
        default=10,
        help="the most seconds for one case or statement (default: 10)",
    )
    add("--seed", type=integer(0), help="the seed of the checks' inputs (default: drawn once, and kept in DIR)")
    add(
        "--roster",
        metavar="CSV",
        type=Path,
        help="the class, to see who is missing (default: the sheet's; kept in DIR)",
    )
    add(
        "--late-penalty",
        metavar="PERCENT",
        type=_percent,
        help="taken off a late notebook's score (default: 0; kept in DIR)",
    )
    add("--sheet", metavar="CSV", type=Path, help="your Canvas or Moodle export; DIR/upload.csv is its filled-in copy")
    add("--encoding", type=encoding, default="utf-8", help="the encoding of --sheet and --roster (default: utf-8)")
    add("--column", help="the sheet's assignment to fill in, where that is not certain")
    add("--overwrite", action="store_true", help="also replace grades that were typed into the sheet, except EX")
    add("--gradescope-zip", metavar="FILE", type=Path, help="build the autograder for --lab")
    add("--gradescope-results", metavar="FILE", type=Path, help="also write Gradescope's results.json")
    add("--json", action="store_true", help="print the results as JSON")


def grade(args: argparse.Namespace) -> int:
    """Grade a notebook, a folder of them, or a zip from Canvas or Moodle. Without --out, only prints the report.

    On Linux, the students' code runs in a sandbox. Exits 1 if a fault of this machine has kept a notebook from being
    graded.
    """
    from labkit.classroom.grading import api, gradescope
    from labkit.classroom.grading.options import Options
    from labkit.migrate import grades as old_grades
    from labkit.migrate import notebooks as old_notebooks

    lab = labs.find(args.lab).number if args.lab else None
    if args.gradescope_zip:
        if lab is None or args.submissions:
            raise UserError("--gradescope-zip takes --lab, and no submissions.")
        gradescope.write_autograder(args.gradescope_zip, lab, args.timeout, args.seed)
        if args.json:
            print(json.dumps({"zip": str(args.gradescope_zip)}))
        else:
            print(f"Upload {args.gradescope_zip} to Gradescope.")
        return 0

    given = {field.name: getattr(args, field.name) for field in fields(Options) if hasattr(args, field.name)}
    given.update(lab=lab, seconds=float(args.timeout), is_on_gradescope=args.gradescope_results is not None)
    options = Options(upgrade=old_notebooks.upgrade, **given)
    if args.out:
        old_grades.upgrade(args.out)
    try:
        with api.grade(args.submissions, args.out, options) as grades:
            if args.gradescope_results:
                files.write_atomic(args.gradescope_results, gradescope.results(grades.of_this_download))
            if args.json:
                rows = [_row_as_json(row) for row in grades.rows]
                print_json({"seed": grades.seed, "graded_now": grades.graded_now, "rows": rows, "notes": grades.notes})
            else:
                _print_grades(grades, args.out)
            sys.stdout.flush()
    except UserError as error:
        if not args.gradescope_results:
            raise
        files.write_atomic(args.gradescope_results, gradescope.results([], str(error)))  # The student sees only this.
        return 0
    if grades.faults:
        print(
            f"labkit grade: {grades.faults} notebook(s) could not be graded, through a fault of this machine.",
            file=sys.stderr,
        )
    return 1 if grades.faults else 0


def _row_as_json(row: Row) -> dict[str, Any]:
    return {
        "student": row.student,
        "lab": row.lab,
        "score": row.score if row.has_score else 0,
        "max_score": row.max_score if row.has_score else 0,
        "status": row.status,
        "flags": row.flags,
        "notes": row.notes,
        "exercises": [asdict(verdict) for verdict in row.result.verdicts],
        "parts": [asdict(part) for part in row.exercises + row.questions],
        "identical_to": row.identical_to,
    }


def _say(line: str) -> None:
    """Print a line without control characters, which a student's file name may hold."""
    print("".join(character for character in line if character.isprintable()))


def _print_grades(grades: Grades, out: Path | None) -> None:
    rows = grades.of_this_download
    for row in rows:
        if row.has_score:
            outcome = f"lab {row.lab}, {row.score} of {row.max_score}"
        else:
            outcome = f"{row.status}. {row.notes}"
        flags = f" (flags: {', '.join(row.flags)})" if row.flags else ""
        _say(f"{row.student}: {outcome.rstrip()}{flags}")
    if len(rows) == 1 and rows[0].graded:
        _print_report(rows[0], is_students_own=out is None)
    if out or len(rows) > 1:
        for note in grades.notes:
            _say(note)
    if out:
        print(
            f"This run checked {grades.graded_now} notebook(s). Open {out / 'index.html'} or {out / 'gradebook.csv'}."
        )


def _print_report(row: Row, *, is_students_own: bool) -> None:
    print("", *map(repr, row.verdicts), "", sep="\n")
    if row.notes:
        _say(row.notes)
    if row.unmarked:
        blank = sum(not answer.text for answer in row.answers)
        print(
            f"The {len(row.unmarked)} review questions are marked by hand, and are not in this score; {blank} are blank."
        )
    if is_students_own:
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row.result.submission.modified))
        print(
            f"This is the file as it was last saved, at {saved}. If you have changed it since, save it and grade again."
        )
