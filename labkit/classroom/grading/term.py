"""The term's record: every file that was ever handed in to a grading folder, and what became of it."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from labkit import files, formats, labs
from labkit.classroom.grading import names, strays
from labkit.classroom.grading.records import Records, is_current
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.errors import UserError

TERM = "term.json"  # in records/
_STORED = ("status", "reason", "lab", "key", "sha256", "download", "source", "meant_for")


def save_results(records: Records, results: list[Result]) -> None:
    entries = []
    for result in results:
        file = result.submission
        about = {"file": str(file.path), "modified": file.modified, "owner": asdict(file.owner)}
        entries.append(about | {name: getattr(result, name) for name in _STORED})
    files.write_atomic(records.folder / TERM, json.dumps({"format_version": formats.GRADING_RECORD, "files": entries}))


class Term:
    def __init__(self, out: Path, records: Records) -> None:
        self.records = records
        self.notes: list[str] = []  # for the instructor, about this run
        self.results: list[Result] = []
        path = records.folder / TERM
        if path.exists() or "gradebook.csv" in files.written_in(out):
            try:
                self.results = [self._load(entry) for entry in json.loads(path.read_bytes())["files"]]
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                raise UserError(f"{path} lists the term's grades, and it is damaged or missing: restore it.") from None
        self._name_students()

    def _load(self, entry: dict[str, Any]) -> Result:
        copy = self.records.copy_path(entry["sha256"])
        submission = Submission(PurePosixPath(entry["file"]), 0, entry["modified"], copy.read_bytes)
        submission.owner = names.Owner(**entry["owner"])
        submission.sha256 = entry["sha256"]
        result = Result(submission, **{name: entry[name] for name in _STORED})
        if result.is_graded:
            # A lost record counts as a fault of the machine, so the next run grades the folder's copy again.
            lost = {"status": "error", "reason": "Its record is lost or damaged. Grade it again."}
            result.take(self.records.load(result.key) or lost)
        return result

    def save(self) -> None:
        save_results(self.records, self.results)

    def _name_students(self) -> None:
        owned = [result for result in self.results if result.status != "ignored"]
        labels = names.labels([(result.submission.owner, result.meant_for) for result in owned])
        for result, student in zip(owned, labels, strict=True):
            result.submission.student = student

    def add(self, results: list[Result], source: Path, lab: str | None) -> list[Result]:
        """Add a download, and return the term's results for its files. Nothing that the term has is dropped."""
        download = 1 + max((result.download for result in self.results), default=0)
        main_lab = lab or strays.lab_of_download(results)
        versions: dict[Any, list[Result]] = {}  # of the file that one student has handed in under one name
        for known in self.results:
            versions.setdefault(_place(known), []).append(known)

        kept = []
        new = []
        for result in results:
            earlier = versions.get(_place(result), [])
            result.download = download
            result.source = str(source.resolve())
            if result.is_graded:
                result.meant_for = result.lab
            else:
                result.meant_for = result.meant_for or _lab_in_name(result) or main_lab or _lab_of(earlier)
            same = next((known for known in reversed(earlier) if _is_same_file(known, result)), None)
            later = [known for known in earlier if same and known.download > same.download]
            if same is None or any(known.source == result.source for known in later):  # it is new, or was put back
                self.results.append(result)
                kept.append(result)
                new.append(result)
                continue
            # A file that has been seen keeps its place in time, so that grading an old download again undoes nothing.
            result.download = same.download
            if later and same.source != result.source:
                self.notes.append(f"{result.submission.path} was handed in before, and a later version of it counts.")
            if not same.is_graded:
                new.append(result)
            kept.append(self._replace(same, result))
        self._name_students()
        if lab is None:
            self._set_strays_aside(new, kept)
        return kept

    def _set_strays_aside(self, new: list[Result], download: list[Result]) -> None:
        strays.set_aside(new, download, self.results)
        for result in new:
            if result.status == "other lab":
                self.notes.append(f"{result.submission.student}: {result.reason} --lab {result.lab} takes it.")
        if len(graded := sorted({result.lab for result in new if result.is_graded})) > 1:
            self.notes.append(
                f"This download held labs {', '.join(graded)}. --undo takes it back, and --lab takes one."
            )

    def undo(self) -> None:
        """Remove the files that the last download added. Their records and copies stay."""
        last = max((result.download for result in self.results), default=0)
        if not last:
            raise UserError("This folder has no download to take back.")
        taken = [result for result in self.results if result.download == last]
        self.results = [result for result in self.results if result.download != last]
        self.notes.append(f"Took back {len(taken)} file(s) of {taken[0].source}.")
        self._name_students()

    def _replace(self, known: Result, result: Result) -> Result:
        if known.is_graded and not result.is_graded:  # A fault, or a run with another --lab, never removes a grade.
            return known
        self.results[self.results.index(known)] = result
        return result

    def to_grade_again(self, *, everything: bool, lab: str | None, apart_from: list[Result]) -> list[Result]:
        """Return the results that met a fault of the machine, and with `everything`, the graded results too."""
        wanted = ("error", "graded") if everything else ("error",)
        return [
            result
            for result in self.results
            if result.status in wanted
            and lab in (None, result.meant_for)
            and result not in apart_from
            and self.records.copy_path(result.sha256).exists()
        ]

    def update(self, known: Result, result: Result) -> None:
        """Replace a known result by the result of grading its copy again."""
        result.download = known.download
        result.source = known.source
        result.meant_for = result.lab if result.is_graded else known.meant_for
        self._replace(known, result)

    def count_outdated(self) -> int:
        """Count the grades that were given before the checks or a library changed."""
        records = (self.records.load(result.key) for result in self.results if result.is_graded and result.sha256)
        return sum(record is not None and not is_current(record) for record in records)


def _place(result: Result) -> tuple[str, str, PurePosixPath]:
    return result.submission.owner.name, result.submission.owner.lms_id, result.submission.path


def _is_same_file(known: Result, result: Result) -> bool:
    if known.download == 0 and not known.sha256:  # The folder has its grade, but no hash of the file.
        return not known.is_graded or (result.is_graded and result.lab == known.lab)
    return known.sha256 == result.sha256


def _lab_in_name(result: Result) -> str:
    file_name = result.submission.path.name
    return next((lab.number for lab in labs.everything().values() if lab.name in file_name), "")


def _lab_of(versions: list[Result]) -> str:
    return versions[-1].meant_for if versions else ""
