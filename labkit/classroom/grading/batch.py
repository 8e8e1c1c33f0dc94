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
from labkit.classroom.grading.records import Records, is_current
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.submissions import Submission
from labkit.classroom.grading.worker import Worker
from labkit.errors import UserError

TRIES = 2  # how often one run tries a notebook, if the machine fails to grade it


def _looks_like_a_notebook(data: bytes) -> bool:
    return b'"cell_type"' in data and data[:40].strip(b"\xef\xbb\xbf \r\n").startswith(b"{")


def _lab_in_title(data: bytes) -> str:
    """Return the lab that the notebook's title names. The title is at the start, so it survives most damage."""
    start = data[:5000].decode(errors="replace")
    return next((number for number in labs.everything() if f"# Lab {number} " in start), "")


def grade_all(
    submissions: list[Submission],
    records: Records,
    *,
    lab: str | None,
    jobs: int,
    seconds: float,
    upgrade: reading.Upgrade,
) -> list[Result]:
    workers = [Worker() for _ in range(jobs)]
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)
    stopping = threading.Event()

    def mark(result: Result, data: bytes) -> None:
        worker = idle.get()
        try:
            for _ in range(TRIES):
                if stopping.is_set():
                    raise KeyboardInterrupt
                name = result.submission.path.name
                record, notebook = worker.mark(data, name=name, lab=lab, seed=records.seed, seconds=seconds)
                if record["status"] != "error":
                    records.save(result.key, record, notebook)
                    break
        finally:
            idle.put(worker)
        result.take(record)
        result.fresh = True

    def grade(submission: Submission) -> Result:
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

        result.key = records.key(result.sha256, submission.path.name, lab, float(seconds))
        result.meant_for = lab or _lab_in_title(data)
        try:
            notebook = reading.parse(data, submission.path.name)
        except UserError as error:
            result.status = "unreadable"
            result.reason = str(error)
            return result
        records.keep_copy(result.sha256, notebook)
        if (record := records.load(result.key)) and is_current(record):
            return result.take(record)
        mark(result, json.dumps(upgrade(notebook)).encode())
        return result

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
