"""Run an answer that is given a process group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from labkit.checks.compare import Wrong
from labkit.checks.trial import Trial
from labkit.ranks.faults import RankError


def run(trial: Trial, observe: Callable[[Any, int, Any], Any], size: int) -> list[Any]:
    """Run `observe(answer, place, group)` on each rank of a group. A group of three has one more rank outside it."""
    outside = 1 if size == 3 else 0

    def in_group(answer: Any, rank: int) -> Any:
        group = dist.new_group(list(range(outside, outside + size)))
        return observe(answer, rank - outside, group) if rank >= outside else None

    try:
        return trial.run(in_group, outside + size)[outside:]
    except RankError:
        if any(len(call.group[1]) > size for call in trial.recording.calls):
            raise Wrong("A collective went to all the ranks, and some are not in this group. Pass the group.") from None
        raise


def last_rank(trial: Trial) -> int:
    """Return the number of a rank that is in the group."""
    return max(span.rank for span in trial.recording.spans)
