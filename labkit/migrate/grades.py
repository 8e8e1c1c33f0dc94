"""Bring a grading folder to today's format. No grade changes, and each file that is rewritten is kept.

labkit 0.1.0 and 0.2.0 both wrote format 1, so the steps tell them apart by the files that the folder has.
"""

from __future__ import annotations

import codecs
import json
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from labkit import files, formats
from labkit.classroom.grading import adjustments, csv_files, names, records, roster, term
from labkit.classroom.grading.editions import Edition
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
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
    settings = out / "records" / records.SETTINGS
    if not settings.is_file():
        return
    with records.locked(out):
        kept = Records(out)
        if kept.settings["format_version"] == formats.GRADING_RECORD:
            return
        _keep_original(settings, out)
        stored = _read_term(kept)
        if stored is None:
            entries, published = _entries_of_0_1_0(out, kept)
            _write_term(out, kept, entries, kept.settings | {"published": published})
        elif stored["format_version"] < formats.GRADING_RECORD:
            _keep_original(kept.folder / term.TERM, out)
            _write_term(out, kept, stored["files"], kept.settings)
        lasting = {name: value for name, value in kept.settings.items() if name in ("seed", "unfinished")}
        files.write_atomic(settings, json.dumps(lasting | {"format_version": formats.GRADING_RECORD}))


def _read_term(kept: Records) -> dict[str, Any] | None:
    path = kept.folder / term.TERM
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        return {"format_version": int(stored["format_version"]), "files": list(stored["files"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} lists the term's grades, and it is damaged: restore it.") from None


def _keep_original(path: Path, out: Path) -> None:
    original = out / "records" / ORIGINALS / path.name
    if path.is_file() and not original.exists():
        original.parent.mkdir(exist_ok=True)
        shutil.copy2(path, original)


# From 0.1.0, which kept only one download, and listed its students only in the tables.


def _entries_of_0_1_0(out: Path, kept: Records) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Return the term's list of files, and its grades. The tables may be edited, so each grade is from its record."""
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
    return [term.entry_of(result) for result in results], published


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


# From 0.2.0, which marked each notebook out of its own edition, and guessed the encoding of each table.


def _write_term(out: Path, kept: Records, entries: list[dict[str, Any]], settings: dict[str, Any]) -> None:
    """Write the term's one file. It now also holds what settings.json held."""
    _convert_adjustments(out)
    published = _published(settings.get("published", {}))
    memory = Memory(
        seed=settings["seed"],
        late_penalty=settings.get("late_penalty", 0),
        roster=_roster(kept),
        sheet=_table(kept.folder / "sheet.csv"),
        labs_of_sheet=settings.get("labs_of_sheet", []),
        overwrite=settings.get("overwrite", False),
        editions=_editions(entries, kept),
        marks=_marks(settings.get("marks", {}), published),
        participants=settings.get("participants", {}),
        columns=settings.get("sheets", {}).get("columns", {}),
        entered=settings.get("sheets", {}).get("written", {}),
        published=published,
    )
    memory.listed = {cell: grades[-1] for cell, grades in memory.entered.items() if grades}
    flagged = [
        entry | {"came_with_other_labs": False, "has_own_scale": entry["status"] == "graded"} for entry in entries
    ]
    term.write(kept, flagged, memory)


def _table(path: Path) -> dict[str, str]:
    return {"name": path.name, "encoding": _encoding_of(path)} if path.exists() else {}


def _roster(kept: Records) -> dict[str, str]:
    """Return the folder's roster. 0.2.0 misread some that are refused today, and such a roster is left out."""
    table = _table(kept.folder / "roster.csv")
    try:
        if table:
            roster.read(kept.folder / table["name"], table["encoding"])
    except UserError:
        return {}
    return table


def _published(grades: dict[str, str]) -> list[dict[str, Any]]:
    """Convert the last run's grades, which were kept as {"ana, lab 02": "7 of 9"}."""
    found = []
    for key, grade in grades.items():
        student, _, lab = key.rpartition(", lab ")
        most = csv_files.number(grade.rpartition(" of ")[2]) or 0
        found.append({"student": student, "filed_as": [student], "lab": lab, "grade": grade, "max": most})
    return found


def _marks(marks: dict[str, Any], published: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert the marks. A whole lab's score is out of the maximum that the last gradebook showed beside it."""
    maxima = {f"{entry['student']}/{entry['lab']}/": entry["max"] for entry in published}
    return {
        key: {"score": score, "note": note, "work": work, "out_of": maxima.get(key)}
        for key, ((score, note), work) in marks.items()
    }


def _editions(entries: list[dict[str, Any]], kept: Records) -> dict[str, Any]:
    """Return the assigned edition of each lab. It is the commonest among the stored grades, or else the longest."""
    by_lab: dict[str, list[Result]] = {}
    for entry in entries:
        if entry["status"] == "graded" and (record := kept.load(entry["key"])):
            result = Result(Submission.absent(PurePosixPath()), "graded").take(record)
            by_lab.setdefault(result.lab, []).append(result)
    found = {}
    for lab, results in by_lab.items():
        count_of = Counter(result.names for result in results)
        typical = max(results, key=lambda result: (count_of[result.names], len(result.names)))
        found[lab] = asdict(Edition.of(typical, typical.names))
    return found


def _convert_adjustments(out: Path) -> None:
    """Rewrite the adjustments as UTF-8."""
    path = out / adjustments.NAME
    if (encoding := _encoding_of(path)) != "utf-8":
        original = path.read_bytes()
        files.write_atomic(files.free_name(path.with_stem("adjustments.original")), original)
        files.write_atomic(path, original.decode(encoding).removeprefix("\ufeff").encode("utf-8-sig"))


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
