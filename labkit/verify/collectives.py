"""Run each collective on known values, and compute what it must return."""

from __future__ import annotations

import statistics
import time

import torch
import torch.distributed as dist

from labkit.ranks.api import device


def tour(rank: int, n: int) -> dict[str, list[float]]:
    """Run each collective on n ranks. Rank r holds n*r + i at index i, so every result is exact."""
    x = torch.arange(n * rank, n * rank + n, dtype=torch.float64, device=device())
    out = {
        name: x.clone()
        for name in ("all_reduce_sum", "all_reduce_avg", "all_reduce_max", "broadcast", "all_to_all", "ring")
    }
    for name in ("sum", "avg", "max"):
        dist.all_reduce(out[f"all_reduce_{name}"], getattr(dist.ReduceOp, name.upper()))
    out["all_reduce_avg"] = out["all_reduce_avg"].round(decimals=9)  # a backend may multiply by 1/n first
    gathered = [torch.empty_like(x) for _ in range(n)]
    dist.all_gather(gathered, x)
    out["all_gather"] = torch.cat(gathered)
    out["reduce_scatter"] = x.new_empty(1)
    dist.reduce_scatter(out["reduce_scatter"], list(x.clone().chunk(n)))
    dist.broadcast(out["broadcast"], src=0)
    dist.all_to_all_single(out["all_to_all"], x)
    if n > 1:  # a rank cannot send to itself
        ring = [dist.P2POp(dist.isend, x, (rank + 1) % n), dist.P2POp(dist.irecv, out["ring"], (rank - 1) % n)]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
    return {name: values.tolist() for name, values in out.items()}


def closed_forms(n: int) -> dict[str, list[list[float]]]:
    """Return what `tour` must give on each of n ranks."""
    ranks = range(n)
    total = [n * n * (n - 1) / 2 + n * i for i in ranks]
    return {
        "all_reduce_sum": [total] * n,
        "all_reduce_avg": [[value / n for value in total]] * n,
        "all_reduce_max": [[n * (n - 1) + i for i in ranks]] * n,
        "all_gather": [list(range(n * n))] * n,
        "reduce_scatter": [[total[r]] for r in ranks],
        "broadcast": [list(ranks)] * n,
        "all_to_all": [[n * sender + r for sender in ranks] for r in ranks],
        "ring": [[n * ((r - 1) % n) + i for i in ranks] for r in ranks],
    }


def time_all_reduce(nbytes: int, repeats: int = 11) -> float:
    """Return the median time of an all-reduce of this size, in seconds."""
    x = torch.zeros(nbytes // 4, device=device())
    times = []
    for _ in range(repeats):
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(x)
        x[0].item()  # on a GPU, waits for the result
        times.append(time.perf_counter() - began)
    return statistics.median(times)
