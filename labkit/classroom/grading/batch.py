"""Grade every submission that has no record yet, several at a time."""

from __future__ import annotations

import hashlib
import json
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from labkit import labs
from labkit.classroom import reading
from labkit.classroom.grading import confining, records
from labkit.classroom.grading.options import Options
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.classroom.grading.term import Term
from labkit.classroom.grading.worker import Confinement, Worker
from labkit.errors import UserError

TRIES = 2  # how often one run tries a notebook, if the machine fails to grade it


def _looks_like_a_notebook(data: bytes) -> bool:
    return b'"cell_type"' in data and data[:40].strip(b"\xef\xbb\xbf \r\n").startswith(b"{")


def _lab_in_title(data: bytes) -> str:
    """Return the lab that the notebook's title names. The title is at the start, so it survives most damage."""
    start = data[:5000].decode(errors="replace")
    return next((number for number in labs.everything() if f"# Lab {number} " in start), "")


class Batch:
    """One run's grading. It adds records to the folder, but they count only when the term is saved."""

    def __init__(self, term: Term, options: Options, confinement: Confinement | None) -> None:
        self.term = term
        self.options = options
        self.confinement = confinement
        self.count = 0  # of the notebooks that it has graded
        self.gaps: list[str] = []  # what the sandbox could not enforce
        self._has_new_seed = options.seed not in (None, term.memory.seed)
        if options.seed is not None:
            term.memory.seed = options.seed
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        self._stopping = threading.Event()

    def grade(self, submissions: list[Submission]) -> list[Result]:
        """Grade a download. A file that the term already has keeps its grade, unless the options ask for a new one."""
        return self._grade_all(submissions, self.options.lab, may_stand=not self.options.regrade)

    def grade_copies(self, known: list[Result]) -> int:
        """Grade the folder's copies of these results again. Return how many keep their old grade after a fault."""
        kept = 0
        for lab in sorted({result.meant_for for result in known}):
            of_lab = [result for result in known if result.meant_for == lab]
            results = self._grade_all([result.submission for result in of_lab], lab or None, may_stand=False)
            for old, result in zip(of_lab, results, strict=True):
                if old.is_graded and result.status == "error":
                    kept += 1
                self.term.update(old, result)
        return kept

    def _grade_all(self, submissions: list[Submission], lab: str | None, *, may_stand: bool) -> list[Result]:
        workers = [Worker(self.confinement or Confinement()) for _ in range(self.options.jobs)]
        self._idle = queue.LifoQueue()
        for worker in workers:
            self._idle.put(worker)
        self._stopping.clear()
        # A worker dies with the thread that started it, so the pool's threads must outlive the workers' use.
        with ThreadPoolExecutor(self.options.jobs) as pool:
            try:
                graded = pool.map(lambda submission: self._grade_one(submission, lab, may_stand), submissions)
                count = len(submissions)
                interval = 0.1 if sys.stderr.isatty() else 30
                is_quiet = count < 2 or self.confinement is None
                results = list(tqdm(graded, desc="grading", total=count, mininterval=interval, disable=is_quiet))
            finally:
                self._stopping.set()
                pool.shutdown(wait=False, cancel_futures=True)
                for worker in workers:
                    worker.stop()
        self.count += sum(result.fresh for result in results)
        self.gaps = next((worker.gaps for worker in workers if worker.gaps), self.gaps)
        return results

    def _grade_one(self, submission: Submission, lab: str | None, may_stand: bool) -> Result:
        if submission.ignored:
            return Result(submission, "ignored", submission.ignored)
        try:
            data = submission.read()
        except UserError as error:
            return Result(submission, "unreadable" if submission.named_as_notebook else "not a notebook", str(error))
        result = Result(submission, "not a notebook", sha256=submission.sha256 or hashlib.sha256(data).hexdigest())
        if not submission.named_as_notebook and not _looks_like_a_notebook(data):
            result.reason = f"{submission.path.name} is not a notebook."
            return result

        result.meant_for = lab or _lab_in_title(data)
        try:
            notebook = self.options.upgrade(reading.parse(data, submission.path.name))
        except UserError as error:
            result.status = "unreadable"
            result.reason = str(error)
            return result
        kept = self.term.records
        kept.keep_copy(result.sha256, notebook)
        if not self._take_stored_grade(result, lab, may_stand):
            result.key = records.key(
                result.sha256, submission.path.name, lab, self.term.memory.seed, self.options.seconds
            )
            if record := kept.load(result.key):  # A run that was killed or refused has graded it.
                result.take(record)
            else:
                self._mark(result, json.dumps(notebook).encode(), lab)
        return result

    def _take_stored_grade(self, result: Result, lab: str | None, may_stand: bool) -> bool:
        """Give the result the grade that the term has for the same file, and return whether that grade holds."""
        known = self.term.graded_version(result)
        record = self.term.records.load(known.key) if known else None
        if known is None or record is None or lab not in (None, known.lab):
            return False
        seed = self.term.memory.seed
        has_other_inputs = self._has_new_seed or (not may_stand and record.get("seed", seed) != seed)
        has_more_time = self.options.seconds > record.get("seconds", self.options.seconds)
        lacked_a_library = any(verdict.lacks for verdict in known.verdicts)
        is_up_to_date = records.is_current(record) or (may_stand and not lacked_a_library)
        if has_other_inputs or has_more_time or not is_up_to_date:
            return False
        result.key = known.key
        result.has_own_scale = known.has_own_scale
        result.take(record)
        return True

    def _mark(self, result: Result, data: bytes, lab: str | None) -> None:
        if self.confinement is None:
            raise UserError(confining.REFUSAL)
        settings = {"seed": self.term.memory.seed, "seconds": self.options.seconds}
        worker = self._idle.get()
        try:
            for _ in range(TRIES):
                if self._stopping.is_set():
                    raise KeyboardInterrupt
                record, notebook = worker.mark(data, name=result.submission.path.name, lab=lab, **settings)
                if record["status"] != "error":
                    self.term.records.save(result.key, record | settings, notebook)
                    break
        finally:
            self._idle.put(worker)
        result.take(record)
        result.fresh = True
