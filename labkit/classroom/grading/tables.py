"""Make the text of each CSV file of a grading folder."""

from __future__ import annotations

from collections.abc import Sequence

from labkit import formats
from labkit.classroom.grading import adjustments
from labkit.classroom.grading.csv_files import tidy, to_csv
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.rows import LISTED, Row

Table = list[Sequence[object]]


def grades(book: Gradebook) -> str:
    by_lab = sorted(book.rows, key=lambda row: row.lab)
    parts = [part.name for row in by_lab for part in row.exercises]
    parts += [part.name for row in by_lab for part in row.questions if part.name in row.questions_in_use]
    parts = list(dict.fromkeys(parts))
    header = ["student", "lab", "score", "max_score", "status", *parts, "flags", "notes", "lms_id", "file"]
    table: Table = [[*header, "format_version", "checks_score", "written_score", "identical_to"]]
    for row in book.rows:
        file = row.result.submission
        scores = {part.name: part.score for part in row.exercises + row.questions if part.score is not None}
        marks = [part.score for part in row.questions if part.score is not None]
        table.append(
            [
                row.student,
                row.lab,
                *([row.score, row.max_score] if row.has_score else ["", ""]),
                row.status,
                *(scores.get(name, "") for name in parts),
                " ".join(row.flags),
                row.notes,
                file.owner.lms_id if row.has_file else file.owner.canvas_id,
                file.path if row.has_file else "",
                formats.GRADEBOOK,
                row.checks_score if row.graded else "",
                tidy(sum(marks)) if marks else "",
                "; ".join(row.identical_to[:LISTED]) + ("; ..." if row.identical_to[LISTED:] else ""),
            ]
        )
    return to_csv(table)


def totals(book: Gradebook) -> str:
    table: Table = [["student", *(f"lab {lab}" for lab in book.labs), "score", "max_score", "percent"]]
    for student in book.students:
        cells = [_score_or_status(student.by_lab[lab]) for lab in book.labs]
        table.append([student.name, *cells, student.score, student.max_score, student.percent])
    return to_csv(table)


def _score_or_status(row: Row) -> float | str:
    return row.score if row.has_score else row.status


def file_list(book: Gradebook) -> str:
    replaced = {old: row.result.submission.path for row in book.rows for old in row.earlier}
    table: Table = [["file", "student", "lab", "status", "reason"]]
    for result in book.results:
        status = result.status
        reason = result.reason
        if result in replaced:
            status = "replaced"
            reason = f"{replaced[result]} counts in its place."
        table.append([result.submission.path, result.submission.student, result.lab, status, reason])
    return to_csv(table)


def unmarked(book: Gradebook) -> str:
    """Return lines to paste into adjustments.csv, grouped by question, in the order of each question's page."""
    waiting = []
    for row in book.rows:
        is_answered = {answer.name: answer.text != "" for answer in row.answers}
        waiting += [(row.lab, name, row.author) for name in row.unmarked if is_answered[name] and row.has_score]
    lines = [[student, lab, name] for lab, name, student in sorted(dict.fromkeys(waiting), key=lambda line: line[:2])]
    return to_csv([adjustments.COLUMNS, *(line + [""] * (len(adjustments.COLUMNS) - 3) for line in lines)])
