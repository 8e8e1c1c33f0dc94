"""The commands for notebooks: init, run and grade."""

from __future__ import annotations

import argparse
import ast
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit import machine
from labkit.arguments import integer, positive, print_json
from labkit.course import labs
from labkit.errors import UserError

if TYPE_CHECKING:
    from labkit.grading.api import Grades
    from labkit.grading.gradebook import Row


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)


def init(args: argparse.Namespace) -> int:
    """Copy the student notebooks into a folder. A notebook that you have edited is never replaced."""
    for name, outcome in labs.copy_to(args.folder.expanduser()).items():
        note = "  (it holds your work)" if outcome == "kept" else ""
        print(f"{outcome:<10}{args.folder / name}{note}")
    return 0


def run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", metavar="NOTEBOOK", nargs="*", help="a file, a folder or a lab number (default: every lab)")
    add("--out", metavar="DIR", type=Path, required=True, help="where the executed notebooks go")
    add("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="such as TIER gpu")
    add("--jobs", type=integer(1), default=1, help="notebooks at a time (default: 1)")
    add("--timeout", metavar="S", type=integer(1), help="the most seconds for one cell (default: no limit)")
    add("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    """Run notebooks with papermill. Exits 1 if a cell raises or an attempted exercise fails its check."""
    paths = labs.find_notebooks(args.notebooks)
    parameters = {name: _literal_or_text(value) for name, value in args.parameter}
    from labkit.course.runner import run_all

    outcomes = run_all(paths, args.out, parameters=parameters, jobs=args.jobs, timeout=args.timeout)
    clean = [outcome for outcome in outcomes if outcome.ok]
    if args.json:
        print_json({"notebooks": [{**asdict(outcome), "ok": outcome.ok} for outcome in outcomes]})
    else:
        print(*outcomes, sep="\n")
        print(f"{len(clean)} of {len(outcomes)} ran cleanly; they are in {args.out}")
    return 0 if clean == outcomes else 1


def _literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def grade_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    jobs = min(8, machine.usable_cores())
    add("submissions", metavar="SUBMISSIONS", type=Path, nargs="?")
    add("--out", metavar="DIR", type=Path, help="where the gradebook and feedback go; use it again to resume")
    add("--lab", help="grade only this lab (default: recognise each notebook's)")
    add("--jobs", type=integer(1, 256), default=jobs, help="default: one for each core, up to 8")
    add("--timeout", metavar="S", type=positive, default=10, help="for one case or statement (default: 10)")
    add("--seed", type=integer(0), help="for the checks' inputs (default: drawn once, and kept in DIR)")
    add("--sheet", metavar="CSV", type=Path, help="your Canvas or Moodle export; DIR/upload.csv is its filled-in copy")
    add("--column", help="the sheet's assignment to fill in, where that is not clear")
    add("--gradescope-zip", metavar="FILE", type=Path, help="build the autograder for --lab")
    add("--gradescope-results", metavar="FILE", type=Path, help="also write Gradescope's results.json")
    add("--json", action="store_true", help="print the results as JSON")


def grade(args: argparse.Namespace) -> int:
    """Grade a notebook, a folder of them, or a zip from Canvas or Moodle. Without --out, only prints the report.

    Student code runs with your rights: see the instructor's guide before you grade a class.
    """
    from labkit.grading import api, gradescope

    lab = labs.number(args.lab) if args.lab else None
    if args.gradescope_zip:
        if lab is None or args.submissions:
            raise UserError("--gradescope-zip takes --lab, and no submissions.")
        gradescope.write_autograder(args.gradescope_zip, lab, args.timeout, args.seed)
        if args.json:
            print(json.dumps({"zip": str(args.gradescope_zip)}))
        else:
            print(f"Upload {args.gradescope_zip} to Gradescope.")
        return 0
    if args.submissions is None:
        raise UserError("Name the notebook, folder or zip to grade (see labkit grade --help).")

    grades = api.grade(
        args.submissions,
        out=args.out,
        lab=lab,
        jobs=args.jobs,
        seconds=args.timeout,
        seed=args.seed,
        sheet=args.sheet,
        column=args.column,
        gradescope_results=args.gradescope_results,
    )
    if grades is None:
        return 0
    if args.json:
        rows = [_row_as_json(row) for row in grades.rows]
        print_json({"seed": grades.seed, "graded_now": grades.graded_now, "rows": rows, "notes": grades.notes})
    else:
        _print_grades(grades, args.out)
    return 0


def _row_as_json(row: Row) -> dict[str, Any]:
    return {
        "student": row.student,
        "lab": row.result.lab,
        "score": row.result.score,
        "max_score": row.result.max_score,
        "status": row.result.status,
        "flags": row.flags,
        "notes": row.notes,
        "exercises": [asdict(verdict) for verdict in row.result.verdicts],
    }


def _print_grades(grades: Grades, out: Path | None) -> None:
    for row in grades.rows:
        result = row.result
        if row.graded and len(grades.rows) == 1:
            print(*map(repr, result.verdicts), "", sep="\n")
            if result.written:
                print(f"The {result.written} review questions are marked by hand, and are not in this score.")
        if row.graded:
            outcome = f"lab {result.lab}, {result.score} of {result.max_score}"
        else:
            outcome = f"{result.status}. {row.notes}"
        line = f"{row.student}: {outcome} {' '.join(row.flags)}".rstrip()
        print("".join(character for character in line if character.isprintable()))  # a file's name can hold anything
    if out:
        for note in grades.notes:
            print(note)
        print(
            f"{grades.graded_now} notebooks were new or changed. Open {out / 'index.html'} or {out / 'gradebook.csv'}."
        )
