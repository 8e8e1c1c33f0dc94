"""Run a trainer on CPU ranks, and count its tensors as a GPU's allocator would. The count goes into its report.

    python -m labkit.finetune.acceptance.counted labkit.sft --max-steps 3 ...

The peak is that of the steps after the first, so it leaves out loading and saving.
"""

from __future__ import annotations

import contextlib
import gc
import runpy
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from labkit.finetune.training import report
from labkit.finetune.training.run import Run
from labkit.ranks import memory


def _update_all_at_once(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Choose the `foreach` optimizer, as PyTorch does on a GPU. On a CPU it would update one tensor at a time."""
    for group in optimizer.param_groups:
        if group.get("foreach") is None and not group.get("fused"):
            group["foreach"] = True


@contextlib.contextmanager
def _loss_kernels_uncounted(tracker: memory.Tracker) -> Iterator[None]:
    """Leave out the copies that TRL's loss makes on a CPU. Private API: on a GPU, these functions are Triton kernels."""
    from trl.kernels import chunked_logprob

    def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            with tracker.paused():
                return function(*args, **options)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
            stack.enter_context(mock.patch.object(chunked_logprob, name, uncounted(getattr(chunked_logprob, name))))
        yield


def main() -> None:
    trainer = sys.argv.pop(1)
    tracker = memory.Tracker()
    found = {"peak_bytes": 0, "peak_method": "the tensors that were alive, from the second step on"}
    end_step = Run.end_step

    def count_and_end_step(run: Run, steps_done: int, *others: Any) -> None:
        if steps_done == 1:
            # The weights were read from a file, and so no operator has shown them to the tracker.
            tracker.follow([found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)])
            tracker.reset_peak()
        found["peak_bytes"] = tracker.peak
        end_step(run, steps_done, *others)

    register_optimizer_step_pre_hook(_update_all_at_once)
    with (
        mock.patch.object(Run, "end_step", count_and_end_step),
        mock.patch.object(report, "peak_memory", lambda: found),
        _loss_kernels_uncounted(tracker),
        tracker,
    ):
        runpy.run_module(trainer, run_name="__main__")


if __name__ == "__main__":
    main()
