"""The term's record: every file that was ever handed in to a grading folder, and what became of it.

The whole term is in one file, so that one write saves all of a run's changes.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from labkit import files, formats, labs
from labkit.classroom.grading import editions, names, strays
from labkit.classroom.grading.editions import Edition
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.records import Records, is_current
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.errors import UserError

TERM = "term.json"  # in records/
_STORED = ("status", "reason", "lab", "key", "sha256", "download", "source", "meant_for")
_STORED_FLAGS = ("came_with_other_labs", "has_own_scale")


def entry_of(result: Result) -> dict[str, Any]:
    """Return what the term's file holds about one result."""
    file = result.submission
    about = {"file": str(file.path), "modified": file.modified, "owner": asdict(file.owner)}
    return about | {name: getattr(result, name) for name in _STORED + _STORED_FLAGS}


def write(records: Records, entries: list[dict[str, Any]], memory: Memory) -> None:
    stored = {"format_version": formats.GRADING_RECORD, "memory": asdict(memory), "files": entries}
    files.write_atomic(records.folder / TERM, json.dumps(stored))


class Term:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.notes: list[str] = []  # for the instructor, about this run
        self.results: list[Result] = []
        self.memory = Memory(records.settings["seed"])
        path = records.folder / TERM
        if path.exists() or "gradebook.csv" in files.written_in(records.folder.parent):
            try:
                stored = json.loads(path.read_bytes())
                self.memory = Memory(**stored["memory"])
                self.results = [self._load(entry) for entry in stored["files"]]
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                raise UserError(f"{path} lists the term's grades, and it is damaged or missing: restore it.") from None
        self._name_students()

    def _load(self, entry: dict[str, Any]) -> Result:
        copy = self.records.copy_path(entry["sha256"])
        submission = Submission(PurePosixPath(entry["file"]), 0, entry["modified"], copy.read_bytes)
        submission.owner = names.Owner(**entry["owner"])
        submission.sha256 = entry["sha256"]
        result = Result(submission, **{name: entry[name] for name in _STORED + _STORED_FLAGS})
        if result.is_graded:
            # A lost record counts as a fault of the machine, so the next run grades the folder's copy again.
            lost = {"status": "error", "reason": "Its record is lost or damaged. Grade it again."}
            result.take(self.records.load(result.key) or lost)
        return result

    def save(self) -> None:
        write(self.records, [entry_of(result) for result in self.results], self.memory)

    def graded_version(self, result: Result) -> Result | None:
        """Return the term's graded result for the very same file of the same student, if it has one."""
        same = (known for known in self.results if known.sha256 == result.sha256 and _place(known) == _place(result))
        return next((known for known in same if known.is_graded), None)

    def _name_students(self) -> None:
        owned = [result for result in self.results if result.status != "ignored"]
        labels = names.labels([(result.submission.owner, result.meant_for) for result in owned])
        for result, student in zip(owned, labels, strict=True):
            result.submission.student = student

    def add(self, results: list[Result], source: Path, lab: str | None) -> list[Result]:
        """Add a download, and return the term's results for its files. Nothing that the term has is dropped."""
        download = 1 + max((result.download for result in self.results), default=0)
        main_lab = lab or strays.lab_of_download(results)
        if not main_lab and not any(result.is_graded for result in results):
            main_lab = self._only_lab()
        self.memory.is_undoing = False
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

    def _only_lab(self) -> str:
        graded = {result.lab for result in self.results if result.is_graded}
        return graded.pop() if len(graded) == 1 else ""

    def _set_strays_aside(self, new: list[Result], download: list[Result]) -> None:
        strays.set_aside(new, download, self.results)
        for result in new:
            if result.status == "other lab":
                self.notes.append(
                    f"{result.submission.path} is lab {result.lab}, and is not counted. "
                    f"To count it, grade this download again with --lab {result.lab}."
                )
        if len(graded := sorted({result.lab for result in new if result.is_graded})) > 1:
            self.notes.append(
                f"This download held labs {', '.join(graded)}, and all of them count. "
                "To count only one, run --undo, and grade the download again with --lab."
            )

    def undo(self) -> None:
        """Remove the files that the last download added. Their records and copies stay."""
        if self.memory.is_undoing:
            self.notes.append(
                "The last --undo was stopped before its end. This run finishes it, and takes no more back."
            )
            return
        self.memory.is_undoing = True
        last = max((result.download for result in self.results), default=0)
        if not last:
            raise UserError("This folder has no download to take back.")
        taken = [result for result in self.results if result.download == last]
        self.results = [result for result in self.results if result.download != last]
        self.notes.append(
            f"Took back the last download: {len(taken)} file(s) of {taken[0].source}. To put it back, grade it again. "
            "--undo does not change adjustments.csv."
        )
        self._name_students()

    def _replace(self, known: Result, result: Result) -> Result:
        if known.is_graded and not result.is_graded:  # A fault, or a run with another --lab, never removes a grade.
            return known
        result.came_with_other_labs = known.came_with_other_labs
        self.results[self.results.index(known)] = result
        return result

    def update(self, known: Result, result: Result) -> None:
        """Replace a known result by the result of grading its copy again."""
        result.download = known.download
        result.source = known.source
        result.meant_for = result.lab if result.is_graded else known.meant_for
        self._replace(known, result)

    def settle_editions(self, named: dict[str, set[str]]) -> list[str]:
        """Remember the assigned edition of each lab, and return warnings. `named` has the cells that --assigned gave."""
        graded: dict[str, list[Result]] = {}
        for result in self.results:
            if result.is_graded:
                graded.setdefault(result.lab, []).append(result)
        for lab in named.keys() - graded.keys():
            raise UserError(f"No notebook of lab {lab} is graded yet: pass --assigned together with its download.")

        warnings = []
        # A lost record must not cost the folder its edition, so a lab is forgotten only when it has no files.
        with_files = {result.meant_for for result in self.results}
        remembered = {lab: stored for lab, stored in self.memory.editions.items() if lab in with_files}
        for lab, results in sorted(graded.items()):
            if lab in named:
                edition = Edition.of(
                    max(results, key=lambda result: (not result.has_own_scale, result.fresh)), named[lab]
                )
            else:
                edition = editions.assigned(results, Edition(**remembered[lab]) if lab in remembered else None)
            remembered[lab] = asdict(edition)
            if editions.seems_wrong(edition, results):
                warnings.append(
                    f"Most students have another edition of lab {lab} than the one that they are marked out of. "
                    "Pass the notebook that you handed out as --assigned."
                )
            if count := sum(result.has_own_scale and result.names != edition.names for result in results):
                warnings.append(
                    f"{count} notebook(s) of lab {lab} keep a stored grade that is out of another edition than the "
                    "class's. --regrade marks them out of the class's."
                )
        self.memory.editions = remembered
        return warnings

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
