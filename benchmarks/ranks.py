"""Starting ranks, and lab 02's DDP."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import Comparison, Skipped, median_seconds
from labkit.ranks import api, launcher


def _under_mp_spawn(rank: int, store: str) -> None:
    launcher.stay_on_this_machine()
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def spawn() -> list[Comparison]:
    # A local function is sent to the ranks whole, as a notebook's function is. The ranks do not import this module.
    def one_all_reduce(rank: int, world_size: int) -> None:
        dist.all_reduce(torch.ones(1))

    def peer() -> None:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_under_mp_spawn, (f"{folder}/store",), nprocs=2)

    api.spawn(one_all_reduce)
    ours = median_seconds(lambda: api.spawn(one_all_reduce), 21)
    what = "Start 2 ranks and all-reduce once, after the first call"
    return [Comparison(what, ours, median_seconds(peer, 3), "mp.spawn", at_most=1 / 15)]


def _steps(rank: int, world_size: int, make_buckets: Any, averager: Any) -> list[float]:
    ours, theirs = (nn.Sequential(*[nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)]) for _ in "ab")
    finish = averager(make_buckets(list(ours.parameters()), 3 * 2**20)).finish
    ddp = nn.parallel.DistributedDataParallel(theirs, bucket_cap_mb=3)

    def step(model: nn.Module, after: Callable[[], object]) -> None:
        model(torch.randn(256, 512)).square().mean().backward()
        after()

    return in_turns([(ours, lambda: step(ours, finish)), (ddp, lambda: step(ddp, lambda: None))], 40)


def in_turns(sides: list[tuple[nn.Module, Callable[[], object]]], repeats: int) -> list[float]:
    """Return each side's median seconds, inside a rank. The sides take turns, so that both meet the same load."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(repeats):
        for (model, run), seen in zip(sides, times, strict=True):
            model.zero_grad()
            dist.barrier()
            began = time.perf_counter()
            run()
            seen.append(time.perf_counter() - began)
    return [statistics.median(seen[3:]) for seen in times]


def ddp() -> list[Comparison]:
    from labkit import labs
    from labkit.labs.common.answers import load_answers

    if "02" not in labs.everything():
        raise Skipped("it times lab 02's answers, which only a clone of the repository has")
    answers = load_answers(labs.find("02"))
    ours, peer = api.spawn(_steps, answers["make_buckets"], answers["overlapped_averager"], timeout=600)[0]
    return [
        Comparison("Forward and backward with lab 02's buckets: 12 layers of 512, 2 ranks", ours, peer, "PyTorch's DDP")
    ]
