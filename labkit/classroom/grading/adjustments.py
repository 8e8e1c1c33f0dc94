"""Read adjustments.csv: the instructor's own marks, overrides, extensions and excusals."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from labkit import files, labs
from labkit.classroom.grading import csv_files
from labkit.errors import UserError, did_you_mean

NAME = "adjustments.csv"
COLUMNS = ("student", "lab", "exercise", "score", "extension", "excused", "late", "note")
_OTHER_HEADERS = {"question": "exercise", "mark": "score", "points": "score", "comment": "note", "notes": "note"}
YES = ("yes", "y", "true", "1", "x", "ex", "excused", "late")
_NO = ("", "no", "n", "false", "0")


@dataclass(frozen=True)
class Adjustment:
    line: int = 0
    student: str = ""
    lab: str = ""
    exercise: str = ""  # or a review question; empty for the whole lab
    score: float | None = None
    out_of: float | None = None  # 100 for a percentage. None means the points that the work has
    extension: str = ""  # as it was written, such as a date
    excused: bool = False
    late: bool = False
    note: str = ""  # The student sees it.

    def score_out_of(self, points: float) -> float | None:
        """Return the score, scaled to work that has this many points."""
        if self.score is None or self.out_of is None:
            return self.score
        return self.score * points / self.out_of

    def refusal(self, problem: str) -> UserError:
        return UserError(f"{NAME}, line {self.line}: {problem}.")


def create(out: Path) -> None:
    """Write the file with only its header, if it does not exist."""
    if not (out / NAME).exists():
        files.write_atomic(out / NAME, csv_files.to_csv([COLUMNS]))


def read(out: Path) -> list[Adjustment]:
    path = out / NAME
    if not path.exists():
        return []
    lines = csv_files.Table(path, advice="Save the file as CSV UTF-8.").lines
    if not lines:
        return []
    top = next((number for number, line in enumerate(lines) if "student" in map(str.lower, line.cells)), 0)
    if all(len([cell for cell in line.cells if cell]) <= 2 for line in lines[:top]):  # A title is above the header.
        lines = lines[top:]
    header = [_OTHER_HEADERS.get(name.lower(), name.lower()) for name in lines[0].cells]
    for name in filter(None, header):
        if name not in COLUMNS:
            near = did_you_mean(name, COLUMNS)
            raise UserError(
                f"The first line of {path} must name its columns, and {name[:40]!r} is not one of "
                f"{', '.join(COLUMNS)}{near}."
            )
        if header.count(name) > 1:
            raise UserError(f"{path} has the column {name!r} twice.")

    found = []
    for line in lines[1:]:
        if line.cells == lines[0].cells:  # The header of unmarked.csv has been pasted in with its lines.
            continue
        if len(line.cells) > len(header) and re.search(r",\d+,\d\d?%?,", ",".join(line.cells[2:])):
            raise Adjustment(line.number).refusal("it has too many cells; a score with a decimal comma needs quotes")
        if any(cell and not (column < len(header) and header[column]) for column, cell in enumerate(line.cells)):
            raise Adjustment(line.number).refusal("a cell is under no header; a note with a comma needs quotes")
        cells = {name: csv_files.from_text(line[header.index(name)]) if name in header else "" for name in COLUMNS}
        found.append(_parse(line.number, cells))
    return found


def _parse(number: int, cells: dict[str, str]) -> Adjustment:
    refusal = Adjustment(number).refusal
    if not cells["student"] or not cells["lab"]:
        raise refusal("it needs a student and a lab")
    try:
        lab = labs.find(cells["lab"].lower().removeprefix("lab").removesuffix(".0")).number
    except UserError as error:
        raise refusal(str(error).rstrip(".")) from None
    if cells["score"].lower() in ("ex", "excused"):
        cells = cells | {"score": "", "excused": "yes"}
    for name in ("excused", "late"):
        if cells[name].lower() not in YES + _NO:
            raise refusal(f"{name} must be yes or empty, not {cells[name][:40]!r}")

    score, out_of = _score(cells["score"])
    if cells["score"] and score is None:
        raise refusal(
            f"the score must be a number from 0 up, or a share such as 80% or 7 of 9, not {cells['score'][:40]!r}"
        )
    if score and out_of and score > out_of:
        raise refusal(f"a score of {cells['score']} is more than full marks")
    adjustment = Adjustment(
        number,
        cells["student"],
        lab,
        cells["exercise"].lower(),
        score,
        out_of,
        extension="" if cells["extension"].lower() in _NO else cells["extension"],
        excused=cells["excused"].lower() in YES,
        late=cells["late"].lower() in YES,
        note=cells["note"],
    )
    if adjustment.exercise and (adjustment.extension or adjustment.late):
        raise refusal("an extension or lateness is for a whole lab, so leave the exercise empty")
    return adjustment


def _score(text: str) -> tuple[float | None, float | None]:
    """Return the score in a cell such as "7", "80%" or "7 of 9", and what it is out of. Other text has no score."""
    if text.endswith("%"):
        return csv_files.number(text.removesuffix("%")), 100
    if share := re.fullmatch(r"(.+?)(?:/| out of | of )(.+)", text, re.I):
        out_of = csv_files.number(share[2])
        return (csv_files.number(share[1]), out_of) if out_of else (None, None)
    return csv_files.number(text), None


def merge(first: Adjustment, second: Adjustment) -> Adjustment:
    """Combine two lines about the same work. They may add to each other, but they must not disagree."""
    if None not in (first.score, second.score) and (first.score, first.out_of) != (second.score, second.out_of):
        raise second.refusal(f"line {first.line} gives another score for the same work; keep one")
    scored = first if second.score is None else second
    merged = Adjustment(
        scored.line,
        scored.student or second.student,
        second.lab,
        second.exercise,
        scored.score,
        scored.out_of,
        extension=second.extension or first.extension,
        excused=first.excused or second.excused,
        late=first.late or second.late,
        note=" ".join(dict.fromkeys(filter(None, [first.note, second.note]))),
    )
    if merged.excused and merged.score is not None:
        raise second.refusal("the same work has a score and is excused; keep one")
    return merged
