"""Stop a run in good order when its machine is taken away.

Slurm and spot machines send SIGTERM a short time before they kill a job. The signal reaches the ranks at different
moments, and perhaps only some of them. So a rank only notes it, and after each step the ranks ask one another.
"""

from __future__ import annotations

import signal
from typing import Any

import torch
import torch.distributed as dist


class Preemption:
    def __init__(self) -> None:
        self.is_agreed = False  # all ranks know that one of them has had the signal
        self._has_signal = False
        self._earlier_handler = signal.getsignal(signal.SIGTERM)

    def listen(self) -> None:
        """Start to note SIGTERM. Before the first step there is nothing to save, so SIGTERM may end the process."""
        signal.signal(signal.SIGTERM, self._note)

    def stop_listening(self) -> None:
        signal.signal(signal.SIGTERM, self._earlier_handler)

    def _note(self, *_: Any) -> None:
        self._has_signal = True

    def agree(self) -> None:
        """Give all ranks the same `is_agreed`, so that they stop after the same step. Every rank must call this."""
        votes = torch.tensor(int(self._has_signal))
        if dist.is_initialized():
            votes = votes.to("cuda" if "nccl" in dist.get_backend() else "cpu")
            dist.all_reduce(votes)
        self.is_agreed = votes.item() > 0
