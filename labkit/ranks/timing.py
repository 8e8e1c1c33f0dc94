"""Time a stretch of work on the host and, on a GPU, with CUDA events."""

from __future__ import annotations

import time

import torch


class Mark:
    """A moment. A GPU runs behind the host, so there it is also an event in the stream."""

    def __init__(self, device: torch.device) -> None:
        self.host = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record()

    def host_ms(self, start: Mark) -> float:
        return 1000 * (self.host - start.host)

    def ms(self, start: Mark) -> float:
        """The device's own time. On a GPU this waits for it, so ask after the work that is being timed."""
        if self.event is None or start.event is None:
            return self.host_ms(start)
        self.event.synchronize()
        return start.event.elapsed_time(self.event)
