"""Checks for lab 00."""

from __future__ import annotations

import torch

from labkit.checks.catalogue import exercise
from labkit.checks.compare import same
from labkit.checks.trial import Trial


@exercise({"two ranks": (2, 1, 0), "gradient accumulation": (4, 3, 0), "a last step that is not full": (3, 2, 1)})
def steps_per_epoch(trial: Trial, world_size: int, grad_accum: int, left_over: int) -> None:
    batch = trial.random.randint(2, 9)
    examples = batch * world_size * grad_accum * trial.random.randint(5, 60) + left_over

    def steps(size: int, drop_last: bool = False) -> int:
        return len(torch.utils.data.BatchSampler(range(examples), size, drop_last))

    global_batch = batch * world_size * grad_accum
    same(
        trial.call(examples, batch, world_size, grad_accum),
        steps(global_batch),
        f"steps_per_epoch({examples}, {batch}, {world_size}, {grad_accum})",
        suspects={
            "The examples that are left over still make a step: round up.": steps(global_batch, drop_last=True),
            "Every rank takes its own batch: did you count the ranks?": steps(batch * grad_accum),
            "A step comes only after grad_accum forward passes.": steps(batch * world_size),
        },
    )
