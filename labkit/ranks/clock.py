"""A clock for time limits that does not run while a busy machine keeps a process from its turn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

import psutil

_HELD_UP = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class FairClock:
    """Counts the CPU time of the busiest process, plus the time during which all of them sleep.

    An endless loop uses CPU time and a deadlock sleeps, so both run it down. Waiting for a core does not.
    """

    def __init__(self) -> None:
        self.elapsed = 0.0
        self._last = time.monotonic()
        self._cpu: dict[int, float] = {}

    def tick(self, pids: Iterable[int]) -> float:
        passed = time.monotonic() - self._last
        if passed < 0.05:
            return self.elapsed
        self._last += passed
        used, runnable = 0.0, False
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                cpu = sum(process.cpu_times()[:2])
                used = max(used, cpu - self._cpu.get(pid, cpu))
                self._cpu[pid] = cpu
                runnable = runnable or process.status() in _HELD_UP
        self.elapsed += min(used, passed) if runnable else passed
        return self.elapsed
