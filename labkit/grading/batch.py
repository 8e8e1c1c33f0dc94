"""Grade every submission that has no record yet, several at a time."""

from __future__ import annotations

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tqdm import tqdm

from labkit import editions
from labkit.checks.verdicts import Verdict
from labkit.errors import UserError
from labkit.grading.records import Records
from labkit.grading.submissions import Submission
from labkit.grading.worker import Worker


@dataclass
class Result:
    submission: Submission
    status: str  # graded, unreadable, unrecognised, other lab, error, not a notebook or ignored
    reason: str = ""
    lab: str = ""
    verdicts: list[Verdict] = field(default_factory=list)
    key: str = ""  # of its record
    fresh: bool = False  # graded in this run, not read from a record
    edition: str = editions.CURRENT
    written: int = 0  # the lab's review questions, which are not in the score

    @property
    def score(self) -> int:
        return sum(verdict.score for verdict in self.verdicts)

    @property
    def max_score(self) -> int:
        return sum(len(verdict.cases) for verdict in self.verdicts)


def _looks_like_a_notebook(data: bytes) -> bool:
    return b'"cell_type"' in data and data[:40].strip(b"\xef\xbb\xbf \r\n").startswith(b"{")


def grade_all(
    submissions: list[Submission], records: Records, *, lab: str | None, jobs: int, seconds: float
) -> list[Result]:
    workers = [Worker() for _ in range(jobs)]  # each starts its process when it first has work
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)
    stopping = threading.Event()

    def grade(submission: Submission) -> Result:
        if submission.clutter:
            return Result(submission, "ignored", "An editor or an operating system left it.")
        try:
            data = submission.read()
        except UserError as error:
            return Result(submission, "unreadable", str(error))
        if not submission.named_as_notebook and not _looks_like_a_notebook(data):
            return Result(submission, "not a notebook", f"{submission.path.name} is not a notebook.")
        key = records.key(data, submission.path.name, lab, float(seconds))
        record = stored = records.load(key)
        if record is None:
            if stopping.is_set():
                raise KeyboardInterrupt
            worker = idle.get()
            try:
                record, notebook = worker.mark(
                    data, name=submission.path.name, lab=lab, seed=records.seed, seconds=seconds
                )
            finally:
                idle.put(worker)
            if record["status"] != "error":
                records.save(key, record, notebook)
        verdicts = [Verdict.from_dict(verdict) for verdict in record.get("verdicts", ())]
        found = {name: record[name] for name in ("status", "reason", "lab", "edition", "written") if name in record}
        return Result(submission, verdicts=verdicts, key=key, fresh=stored is None, **found)

    # A worker dies with the thread that started it, so the pool's threads must outlive the workers' use.
    with ThreadPoolExecutor(jobs) as pool:
        try:
            results = pool.map(grade, submissions)
            count = len(submissions)
            interval = 0.1 if sys.stderr.isatty() else 30
            return list(tqdm(results, desc="grading", total=count, mininterval=interval, disable=count < 2))
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.stop()
                worker.folder.cleanup()
