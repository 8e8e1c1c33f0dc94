"""Two clocks: one to time work on a device, and one for time limits on a busy machine."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

_HELD_UP = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Mark:
    """A moment in time. A GPU runs behind the host, so on a GPU the moment is also a CUDA event in the stream."""

    def __init__(self, device: torch.device) -> None:
        import torch

        self.host = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record()

    def host_ms(self, start: Mark) -> float:
        return 1000 * (self.host - start.host)

    def ms(self, start: Mark) -> float:
        """Return the device's milliseconds since `start`. This waits for the GPU, so call it after the timed work."""
        if self.event is None or start.event is None:
            return self.host_ms(start)
        self.event.synchronize()
        return start.event.elapsed_time(self.event)


class FairClock:
    """A clock that counts the CPU time of the busiest process, and the time during which all the processes sleep.

    An endless loop uses CPU time and a deadlock sleeps, so both advance the clock. Waiting for a free core does not.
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
        used = 0.0
        runnable = False
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                times = process.cpu_times()
                cpu = times.user + times.system
                used = max(used, cpu - self._cpu.get(pid, cpu))
                self._cpu[pid] = cpu
                runnable = runnable or process.status() in _HELD_UP
        self.elapsed += min(used, passed) if runnable else passed
        return self.elapsed
