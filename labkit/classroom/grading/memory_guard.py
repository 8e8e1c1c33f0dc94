"""Limit the memory of all a submission's processes together. A limit on each process alone would not cover children."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import psutil

from labkit import processes
from labkit.ranks import fork_server

LIMIT = 2_000_000_000  # bytes, beyond what the libraries take
SENTENCE = f"Your code's processes took more than {LIMIT / 1e9:g} GB together, and were stopped."


class MemoryGuard:
    """Watches the descendants of a grading process. All of them but the fork server belong to the submission."""

    def __init__(self) -> None:
        self.trips = 0  # how often the limit has been passed
        self.spares_ranks = False  # It is set while the only rank runs papermill, and no student code.
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> MemoryGuard:
        self._server = fork_server.get()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def follow_server(self) -> None:
        """Look up the fork server again. If a submission has killed it, a new one has been started."""
        self._server = fork_server.get()

    def _watch(self) -> None:
        # Resident sizes are quick to read, but they count a shared page once for each process.
        # So they only decide when to make the slow, exact count.
        counted = resident_then = 0
        looked_at = 0.0
        while not self._done.wait(0.1):
            server = self._server.process.pid
            tree = processes.descendants(os.getpid())
            resident = sum(_resident(process) for process in tree)
            resident_then = min(resident_then, resident)
            may_be_over = counted + resident - resident_then > LIMIT or time.monotonic() - looked_at > 2
            if resident <= LIMIT or not may_be_over:
                continue
            libraries = sum(_resident(process) for process in tree if process.pid == server)
            counted = processes.proportional_bytes(tree) - libraries
            resident_then = resident
            looked_at = time.monotonic()
            if counted > LIMIT:
                self.trips += 1
                processes.kill([process for process in tree if not self._is_spared(process, server)])

    def _is_spared(self, process: psutil.Process, server: int) -> bool:
        with contextlib.suppress(psutil.Error):
            return process.pid == server or (self.spares_ranks and process.ppid() == server)
        return True  # it has gone


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0
