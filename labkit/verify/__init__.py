"""Labs 01 and 02's demonstrations as one self-test."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from labkit.errors import UserError
from labkit.ranks import anywhere
from labkit.verify import collectives, data_parallel

TOLERANCE = 1e-12


def _on_rank(rank: int, world_size: int, steps: int, seed: int) -> dict[str, Any]:
    return {
        "backend": str(dist.get_backend()),
        "collectives": collectives.tour(rank, world_size),
        "seconds": collectives.time_all_reduce(4 * 2**20),
        "runs": {way: data_parallel.train(rank, world_size, way, steps, seed) for way in data_parallel.WAYS},
    }


def verify(world_size: int | None = None, *, steps: int = 8, seed: int = 0) -> dict[str, Any] | None:
    """The report that `labkit verify --json` prints. Under torchrun, None on all ranks but the first."""
    world_size = anywhere.world_size(world_size)
    if world_size < 2:
        raise UserError("One rank has nothing to compare: start at least 2, such as with --nproc-per-node 2.")
    ranks = anywhere.run(_on_rank, steps, seed, world_size=world_size)
    if ranks is None:
        return None
    tour = {}
    for name, expected in collectives.closed_forms(world_size).items():
        result = [rank["collectives"][name] for rank in ranks]
        tour[name] = {"ok": result == expected, "result": result, "expected": expected}
    reference = data_parallel.one_process(world_size, steps, seed)
    variants = {}
    for way in data_parallel.WAYS:
        traces = [rank["runs"][way]["trace"] for rank in ranks]
        gap = max((trace - reference).abs().max().item() for trace in traces)
        agree = all(trace.equal(traces[0]) for trace in traces)
        ok = gap > TOLERANCE and not agree if way == "control" else gap <= TOLERANCE and agree
        variants[way] = {"ok": ok, "max_difference": gap, "ranks_agree": agree}
    ok = all(found["ok"] for found in [*tour.values(), *variants.values()])
    control = variants.pop("control")
    return {
        "format_version": 1,
        "ok": ok,
        "world_size": world_size,
        "backend": ranks[0]["backend"],
        "steps": steps,
        "seed": seed,
        "tolerance": TOLERANCE,
        "collectives": tour,
        "variants": variants,
        "control": control,
        "ranks_agree": all(found["ranks_agree"] for found in variants.values()),
        "bucket_count": ranks[0]["runs"]["ddp"]["all_reduces_in_last_step"],
        "all_reduce_4mib_seconds": max(rank["seconds"] for rank in ranks),
    }
