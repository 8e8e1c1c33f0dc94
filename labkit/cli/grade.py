"""Grade a notebook, a folder of them, or a zip from Canvas or Moodle. Without --out, only prints the report.

Student code runs with your rights: see the instructor's guide before you grade a class."""

from __future__ import annotations

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from labkit import files, machine
from labkit.arguments import positive, whole
from labkit.course import labs
from labkit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("submissions", metavar="SUBMISSIONS", type=Path, nargs="?")
    add("--out", metavar="DIR", type=Path, help="where the gradebook and feedback go; use it again to resume")
    add("--lab", help="grade only this lab (default: recognise each notebook's)")
    add(
        "--jobs", type=whole(1, 256), default=min(8, machine.usable_cores()), help="default: one for each core, up to 8"
    )
    add("--timeout", metavar="S", type=positive, default=10, help="for one case or statement (default: 10)")
    add("--seed", type=whole(0), help="for the checks' inputs (default: drawn once, and kept in DIR)")
    add("--sheet", metavar="CSV", type=Path, help="your Canvas or Moodle export; DIR/upload.csv is its filled-in copy")
    add("--column", help="the sheet's assignment to fill in, where that is not clear")
    add("--gradescope-zip", metavar="FILE", type=Path, help="build the autograder for --lab")
    add("--gradescope-results", metavar="FILE", type=Path, help="also write Gradescope's results.json")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    from labkit.grading import gradescope

    lab = labs.number(args.lab) if args.lab else None
    if args.gradescope_zip:
        if lab is None or args.submissions:
            raise UserError("--gradescope-zip takes --lab, and no submissions.")
        if args.gradescope_zip.exists():
            raise UserError(f"{args.gradescope_zip} exists already: choose another name.")
        files.write_whole(args.gradescope_zip, gradescope.autograder(lab, args.timeout, args.seed))
        print(
            json.dumps({"zip": str(args.gradescope_zip)})
            if args.json
            else f"Upload {args.gradescope_zip} to Gradescope."
        )
        return 0
    if args.submissions is None:
        raise UserError("Name the notebook, folder or zip to grade (see labkit grade --help).")
    if args.sheet and not args.out:
        raise UserError("--sheet needs --out, for the filled-in copy.")
    if args.out and args.out.resolve() == args.submissions.resolve():
        raise UserError("--out must not be the submissions themselves, which are never changed.")
    with tempfile.TemporaryDirectory(prefix="labkit-") as scratch:
        try:
            return _grade(args, lab, args.out or Path(scratch))
        except UserError as error:
            if not args.gradescope_results:
                raise
            files.write_whole(args.gradescope_results, gradescope.results([], str(error)))  # all that the student sees
            return 0


def _grade(args: argparse.Namespace, lab: str | None, out: Path) -> int:
    from labkit.grading import batch, gradebook, gradescope, publishing, records, sheets, submissions

    sheet = sheets.Sheet(args.sheet, args.column) if args.sheet else None
    with submissions.collect(args.submissions, leave_out=out) as found:
        kept = records.Records(out, args.seed)
        results = batch.grade_all(found, kept, lab=lab, jobs=args.jobs, seconds=args.timeout)
    rows = gradebook.rows(results)
    notes = publishing.publish(out, results, rows, kept) if args.out else []
    if args.gradescope_results:
        files.write_whole(args.gradescope_results, gradescope.results(rows))
    if sheet:
        text, missing = sheet.fill(rows)
        notes += publishing.write(out / "upload.csv", text)
        notes += [f"No one row of the sheet belongs to {student}: enter that grade by hand." for student in missing]
    fresh = sum(result.fresh for result in results)
    if args.json:
        entries = [
            {"student": row.student, "lab": r.lab, "score": r.score, "max_score": r.max_score, "status": r.status}
            | {"flags": row.flags, "notes": row.notes, "exercises": [asdict(verdict) for verdict in r.verdicts]}
            for row, r in ((row, row.result) for row in rows)
        ]
        print(
            json.dumps(
                {"format_version": 1, "seed": kept.seed, "graded_now": fresh, "rows": entries, "notes": notes}, indent=1
            )
        )
        return 0
    for row in rows:
        result = row.result
        if len(rows) == 1 and row.graded:
            print(*map(repr, result.verdicts), "", sep="\n")
        outcome = (
            f"lab {result.lab}, {result.score} of {result.max_score}" if row.graded else f"{result.status}. {row.notes}"
        )
        print("".join(c for c in f"{row.student}: {outcome} {' '.join(row.flags)}".rstrip() if c.isprintable()))
    if args.out:
        print(
            *notes,
            f"{fresh} notebooks were new or changed. Open {out / 'index.html'} or {out / 'gradebook.csv'}.",
            sep="\n",
        )
    return 0
