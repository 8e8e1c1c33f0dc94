"""Read a grading folder of labkit 0.1.0, which kept one download and no list of whose each record is."""

from __future__ import annotations

import contextlib
from pathlib import Path, PurePosixPath

from labkit.classroom.grading import before_encodings, csv_files, names
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.errors import UserError


def results_in(out: Path, records: Records) -> list[Result]:
    """From its gradebook and its list of files. Either may have been edited, so each grade comes from its record."""
    lines = {line["file"]: line for line in _lines(out / "files.csv") if line["status"] != "replaced"}
    lines |= {line["file"]: lines.get(line["file"], {}) | line for line in _lines(out / "gradebook.csv")}
    if not lines:
        return []
    stored = {path.stem: record for path in records.folder.glob("*.json") if (record := records.load(path.stem))}

    results = []
    for line in lines.values():
        path = PurePosixPath(line["file"])
        owner = names.from_lms(path.parts) or names.Owner(line["student"])
        submission = Submission(path, 0, 0, bytes, owner=owner)
        result = Result(submission, line["status"], lab=line["lab"], meant_for=line["lab"])
        if result.is_graded:
            result.key = _key_of(line, out, stored)
            result.take(stored[result.key])
        else:
            result.reason = line.get("reason") or line.get("notes", "")
        results.append(result)
    return results


def _lines(path: Path) -> list[dict[str, str]]:
    with contextlib.suppress(UserError, ValueError):
        header, *lines = csv_files.Table(path, before_encodings.encoding_of(path)).lines
        if {"file", "student", "lab", "status"} <= set(header.cells):
            found = [{name: csv_files.from_text(line[i]) for i, name in enumerate(header.cells)} for line in lines]
            return [line | {"lab": line["lab"] and line["lab"].zfill(2)} for line in found if line["file"]]
    return []


def _key_of(line: dict[str, str], out: Path, stored: dict[str, dict]) -> str:
    """The record whose executed notebook is the student's; or else one with the same score in every exercise."""
    of_lab = {key: r for key, r in stored.items() if r["status"] == "graded" and r["lab"] == line["lab"]}
    folder = out / "students" / names.folder_name(line["student"])
    notebooks = [path.read_text(encoding="utf-8", errors="replace") for path in folder.glob(f"{line['lab']}_*.ipynb")]
    for key, record in of_lab.items():
        if record["notebook"] in notebooks:
            return key
    for key, record in of_lab.items():
        scores = {v["exercise"]: str(sum(case["passed"] for case in v["cases"])) for v in record["verdicts"]}
        if scores.items() <= line.items():
            return key
    raise UserError(f"{out} has no record of {line['student']}'s grade in lab {line['lab']}: choose a new --out.")
