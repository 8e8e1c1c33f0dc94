"""Train one model in three data-parallel ways, and in one process on the whole batch.

The training is SGD with momentum in float64. A fourth run, the control, never communicates and so must differ.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from labkit.ranks.api import device
from labkit.ranks.recording import record

WAYS = ("manual", "ddp", "no_sync", "control")
BATCH = 4  # on each rank
BUCKET_MB = 0.002  # small enough that this small model needs several buckets


def _setup(model_seed: int, data_seed: int, examples: int) -> tuple[nn.Module, torch.Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(data_seed)
        data = torch.randn(examples, 8, dtype=torch.float64)
        torch.default_generator.manual_seed(model_seed)
        return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 8)).double(), data


def _shard(data: torch.Tensor, rank: int, world_size: int, seed: int) -> tuple[torch.Tensor, ...]:
    return data[list(DistributedSampler(data, world_size, rank, seed=seed))].split(BATCH)  # type: ignore[arg-type]


def _loss(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return (model(x) - x.sin()).square().mean()


def _state(parameters: Iterable[Any]) -> torch.Tensor:
    """Return the weights and the gradients as one vector. In a short run, the weights alone can hide a wrong scale."""
    return torch.cat([part.detach().flatten().cpu() for p in parameters for part in (p, p.grad)])


def train(rank: int, world_size: int, way: str, steps: int, seed: int) -> dict[str, Any]:
    """Train on this rank, and return the weights and gradients after each step.

    The ranks start from different weights, so a missing broadcast shows. In the control they start from the same
    weights, so that its only fault is the missing all-reduce.
    """
    model, data = _setup(seed + (0 if way == "control" else rank), seed, steps * BATCH * world_size)
    network: Any = model.to(device())
    if way == "manual":
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)
    elif way != "control":
        network = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=BUCKET_MB)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    trace = []
    for x in _shard(data.to(device()), rank, world_size, seed):
        optimizer.zero_grad()
        pieces = x.chunk(2 if way == "no_sync" else 1)
        with record() as recording:
            for number, piece in enumerate(pieces, 1):
                with network.no_sync() if number < len(pieces) else contextlib.nullcontext():
                    (_loss(network, piece) / len(pieces)).backward()
        if way == "manual":
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        optimizer.step()
        trace.append(_state(model.parameters()))
    all_reduces = sum(call.kind == "all_reduce" for call in recording.calls)
    return {"trace": torch.stack(trace), "all_reduces_in_last_step": all_reduces}


def one_process(world_size: int, steps: int, seed: int) -> torch.Tensor:
    model, data = _setup(seed, seed, steps * BATCH * world_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    trace = []
    for batches in zip(*(_shard(data, rank, world_size, seed) for rank in range(world_size)), strict=True):
        optimizer.zero_grad()
        _loss(model, torch.cat(batches)).backward()
        optimizer.step()
        trace.append(_state(model.parameters()))
    return torch.stack(trace)
