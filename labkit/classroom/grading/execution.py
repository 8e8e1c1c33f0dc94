"""Run an assembled notebook with papermill, in a forked process, and stop any cell that misbehaves."""

from __future__ import annotations

import json
import linecache
import os
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from labkit.checks import answers, catalogue
from labkit.classroom import kernels
from labkit.classroom.grading import forked_kernel
from labkit.ranks import source
from labkit.ranks.timing import FairClock

FLOOD = 200_000_000  # bytes that one cell's output may fill in this process
KEPT = 20_000  # characters of one cell's output that are kept
IMPORT_SECONDS = 120  # an import of a large library is slow through no fault of the student
_HAND_IN = (
    '__import__("labkit.classroom.grading.execution", fromlist=["hand_in"]).hand_in({folder!r}, {exercise!r}, {answer})'
)


def run(rank: int, world_size: int, notebook: Any, skip: list[int], seconds: float) -> bytes:
    """Run the notebook without the cells in `skip`. Return JSON with each cell's output, and any stopped cell."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]  # this is a notebook, not a rank
    kernel = forked_kernel.fork()
    folder = Path.cwd()
    for index, cell in enumerate(notebook.cells):
        notes = cell.metadata.get("labkit", {})
        if index in skip:
            cell.source = ""
        elif "answer" in notes:
            cell.source = _HAND_IN.format(folder=str(folder), **notes)
    watch = _Watch(kernel, notebook, seconds)
    threading.Thread(target=watch.run, daemon=True).start()
    done = kernels.execute(notebook, folder, kernel=kernel, on_cell=watch.begin, allow_errors=True)
    cells = [_summary(cell) for cell in done.notebook.cells if not _is_banner(cell)]
    stopped = None
    if watch.reason:
        stopped = {"cell": watch.index, "kind": "timeout", "text": watch.reason}
    elif done.kernel_died:
        stopped = {"cell": watch.index, "kind": "killed", "text": "This code crashed the kernel."}
    return json.dumps({"cells": cells, "stopped": stopped}).encode()


def hand_in(folder: str, exercise: str, answer: Any) -> None:
    """Save an answer for the grader. This runs in the student's kernel in place of the check, and decides nothing."""
    packed = answers.pack(catalogue.find(exercise), answer)
    cells = {file: linecache.getlines(file) for file in list(linecache.cache) if source.is_cell(file)}
    notes = {"modules": packed.modules, "untouched": packed.untouched, "uses": packed.uses, "slip": packed.slip}
    Path(folder, f"{exercise}.json").write_text(json.dumps(notes | {"cells": cells}))
    Path(folder, f"{exercise}.pickle").write_bytes(packed.pickle)


def _is_banner(cell: Any) -> bool:
    """Return whether papermill has added this cell to point to an error."""
    return "papermill-error-cell-tag" in cell.metadata.get("tags", ())


def _summary(cell: Any) -> dict[str, Any]:
    """Return a cell's output as plain text. A student's HTML or script must not reach the instructor's browser."""
    outputs = cell.get("outputs", ())
    text = ""
    for output in outputs[:1000]:
        plain = output.get("text") or output.get("data", {}).get("text/plain", "")
        text += str(plain)[:KEPT]
    errors = [[str(o.ename)[:200], str(o.evalue)[:1000]] for o in outputs if o.output_type == "error"]
    return {"text": text[:KEPT], "error": errors[0] if errors else None}


class _Watch:
    """Ends the kernel when a cell runs for too long, or prints too much."""

    def __init__(self, kernel: kernels.Kernel, notebook: Any, seconds: float) -> None:
        self.kernel = kernel
        self.notebook = notebook
        self.seconds = seconds
        self.index = -1  # of the cell that is running
        self.reason = ""  # why that cell was stopped
        self.clock = FairClock()
        self.memory = 0

    def begin(self, index: int) -> None:
        if not self.reason:
            self.index = index
            self.clock = FairClock()
            self.memory = psutil.Process().memory_info().rss

    def run(self) -> None:
        while not self.reason:
            time.sleep(0.1)
            if self.index < 0 or not self.kernel.pid:
                continue
            imports = self.notebook.cells[self.index].metadata.get("labkit", {}).get("imports")
            limit = max(self.seconds, IMPORT_SECONDS) if imports else self.seconds
            if self.clock.tick([self.kernel.pid, os.getpid()]) > limit:
                self.reason = f"This code was still running after {self.seconds:g} s, and was stopped."
            elif psutil.Process().memory_info().rss - self.memory > FLOOD:
                self.reason = "This code printed far too much, and was stopped."
        self.kernel.end()
