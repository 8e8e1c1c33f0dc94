"""Run one function on ranks: those that torchrun started, or else our own."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from labkit.errors import UserError
from labkit.ranks import api, loopback


def launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def world_size(asked: int | None) -> int:
    if not launched():
        return asked or 2
    started = int(os.environ["WORLD_SIZE"])
    if asked not in (None, started):
        raise UserError(f"--world-size is {asked}, but the launcher started {started} ranks.")
    return started


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """gloo and NCCL write to file descriptor 1, which `--json` keeps for its one document."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def run(
    fn: Callable[..., Any], *args: Any, world_size: int, timeout: float = 3600, gpus: bool = True
) -> list[Any] | None:
    """Every rank's result; under torchrun, None on all ranks but the first. Uses NCCL if each can have a GPU."""
    import torch
    import torch.distributed as dist

    backend = (
        "nccl" if gpus and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) else "gloo"
    )
    with output_to_stderr():
        if not launched():
            return api.spawn(fn, *args, world_size=world_size, timeout=timeout, backend=backend)
        loopback.stay_on_this_machine()
        if backend == "nccl":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group(backend)
        try:
            rank, results = dist.get_rank(), [None] * world_size
            dist.all_gather_object(results, fn(rank, world_size, *args))
            return results if rank == 0 else None
        finally:
            dist.destroy_process_group()
