"""Bring a grading folder to today's format. No grade changes, and each file that is rewritten is kept.

labkit 0.1.0 and 0.2.0 both wrote format 1, so the steps tell them apart by the files that the folder has.
"""

from __future__ import annotations

import codecs
import json
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from labkit import files, formats
from labkit.classroom.grading import adjustments, csv_files, names, records
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.classroom.grading.term import TERM, save_results
from labkit.errors import UserError

ORIGINALS = "before-upgrade"  # a folder inside records/
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def upgrade(out: Path) -> None:
    """Upgrade the grading folder `out`, if it is an old one. If this is interrupted, it can safely run again."""
    settings = out / "records" / "settings.json"
    if not settings.is_file():
        return
    with records.locked(out):
        if records.read_settings(settings)["format_version"] == formats.GRADING_RECORD:
            return
        _keep_original(settings, out)
        kept = Records(out, seed=None)
        if not (kept.folder / TERM).exists():
            _add_term(out, kept)
        if "roster_encoding" not in kept.settings:
            _add_encodings(out, kept)
        kept.remember(format_version=formats.GRADING_RECORD)


def _keep_original(path: Path, out: Path) -> None:
    original = out / "records" / ORIGINALS / path.name
    if path.is_file() and not original.exists():
        original.parent.mkdir(exist_ok=True)
        shutil.copy2(path, original)


# From 0.1.0, which kept only one download, and listed its students only in the tables.


def _add_term(out: Path, kept: Records) -> None:
    """Write the term's list of files. The tables may have been edited, so each grade is taken from its record."""
    lines = {line["file"]: line for line in _lines(out / "files.csv") if line["status"] != "replaced"}
    for line in _lines(out / "gradebook.csv"):
        lines[line["file"]] = lines.get(line["file"], {}) | line
    _keep_original(out / "files.csv", out)
    _keep_original(out / "gradebook.csv", out)

    results = []
    published = {}  # The next run lists each grade that differs from these.
    for line in lines.values():
        path = PurePosixPath(line["file"])
        owner = names.from_lms(path.parts) or names.Owner(line["student"])
        submission = Submission.absent(path, owner=owner)
        result = Result(submission, line["status"], lab=line["lab"], meant_for=line["lab"])
        if result.is_graded:
            result.key, record = _record_of(line, out, kept)
            record_path = kept.folder / f"{result.key}.json"
            _keep_original(record_path, out)
            files.write_atomic(record_path, json.dumps({"edition": "0.1.0", **record}))
            result.take(record)
            published[f"{line['student']}, lab {result.lab}"] = f"{result.score} of {result.max_score}"
        else:
            result.reason = line.get("reason") or line.get("notes", "")
        results.append(result)
    kept.remember(published=published)
    save_results(kept, results)


def _lines(path: Path) -> list[dict[str, str]]:
    """Return the lines of one of 0.1.0's tables. A table that has been edited beyond recognition has none."""
    try:
        header, *lines = csv_files.Table(path, _encoding_of(path)).lines
    except ValueError:  # The file is missing, empty or unreadable.
        return []
    if not {"file", "student", "lab", "status"} <= set(header.cells):
        return []
    found = []
    for line in lines:
        cells = {name: csv_files.from_text(line[column]) for column, name in enumerate(header.cells)}
        if cells["lab"]:
            cells["lab"] = cells["lab"].zfill(2)  # A spreadsheet saves 02 as 2.
        if cells["file"]:
            found.append(cells)
    return found


def _record_of(line: dict[str, str], out: Path, kept: Records) -> tuple[str, dict[str, Any]]:
    """Return the key and the record that hold the student's executed notebook, or else the same scores as the line."""
    of_lab = {}
    for path in kept.folder.glob("*.json"):
        record = kept.load(path.stem)
        if record and record["status"] == "graded" and record["lab"] == line["lab"]:
            of_lab[path.stem] = record
    folder = out / "students" / names.folder_name(line["student"])
    notebooks = [path.read_text(encoding="utf-8", errors="replace") for path in folder.glob(f"{line['lab']}_*.ipynb")]
    for key, record in of_lab.items():
        if record["notebook"] in notebooks:
            return key, record
    for key, record in of_lab.items():
        scores = {}
        for verdict in record["verdicts"]:
            scores[verdict["exercise"]] = str(sum(case["passed"] for case in verdict["cases"]))
        if scores.items() <= line.items():
            return key, record
    raise UserError(f"{out} has no record of {line['student']}'s grade in lab {line['lab']}: choose a new --out.")


# From 0.2.0, which guessed the encoding of each table.


def _add_encodings(out: Path, kept: Records) -> None:
    """Record the encodings of the roster and the sheet, and rewrite the adjustments as UTF-8."""
    path = out / adjustments.NAME
    if (encoding := _encoding_of(path)) != "utf-8":
        original = path.read_bytes()
        files.write_atomic(files.free_name(path.with_stem("adjustments.original")), original)
        files.write_atomic(path, original.decode(encoding).removeprefix("\ufeff").encode("utf-8-sig"))
    kept.remember(
        roster_encoding=_encoding_of(kept.folder / "roster.csv"),
        sheet_encoding=_encoding_of(kept.folder / "sheet.csv"),
    )


def _encoding_of(path: Path) -> str:
    """Return the encoding that the old releases guessed for this table. The stored grades came from that guess."""
    data = path.read_bytes() if path.is_file() else b""
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    for encoding in [*marked[:1], "utf-8", "cp1252"]:
        try:
            data.decode(encoding)
        except UnicodeError:
            continue
        return encoding
    return "latin-1"  # It has a character for every byte.
