"""Self-tests of a machine: its libraries, its collectives, and data parallelism against one process."""

from __future__ import annotations

import shutil
from typing import Any

import torch.distributed as dist

from labkit import formats, machine
from labkit.errors import UserError
from labkit.ranks import api, launcher
from labkit.verify import collectives, data_parallel, gpu_stack

TOLERANCE = 1e-12


def _on_rank(rank: int, world_size: int, steps: int, seed: int) -> dict[str, Any]:
    return {
        "backend": str(dist.get_backend()),
        "collectives": collectives.tour(rank, world_size),
        "seconds": collectives.time_all_reduce(4 * 2**20),
        "runs": {way: data_parallel.train(rank, world_size, way, steps, seed) for way in data_parallel.WAYS},
    }


def verify(world_size: int | None = None, *, steps: int = 8, seed: int = 0) -> dict[str, Any] | None:
    """Return the report that `labkit verify --json` prints. Under torchrun, every rank except the first gets None."""
    world_size = launcher.choose_world_size(world_size)
    if world_size < 2:
        raise UserError("One rank has nothing to compare: start at least 2, such as with --nproc-per-node 2.")
    ranks = api.spawn_or_join(_on_rank, steps, seed, world_size=world_size)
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
        ok = gap <= TOLERANCE and agree
        if way == "control":  # it never communicates, so a comparison that works must catch it
            ok = gap > TOLERANCE and not agree
        variants[way] = {"ok": ok, "max_difference": gap, "ranks_agree": agree}
    ok = all(found["ok"] for found in [*tour.values(), *variants.values()])
    control = variants.pop("control")
    return {
        "format_version": formats.COMMAND_OUTPUT,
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


def environment() -> dict[str, Any]:
    """Report whether this machine can run the course, and what it lacks."""
    versions = machine.versions()
    hardware = machine.hardware()
    problems = [f"{name} is not installed: run `make setup`." for name, version in versions.items() if version is None]
    problems += gpu_stack.problems()
    try:
        sums = [found["all_reduce_sum"] for found in api.spawn(collectives.tour, world_size=2)]
        works = sums == collectives.closed_forms(2)["all_reduce_sum"]
        detail = "they start, and their all-reduce is right" if works else f"their all-reduce gave {sums}"
    except RuntimeError as error:
        works = False
        detail = str(error)
    if not works:
        problems.append(
            "two ranks could not work together; a firewall that blocks loopback connections can cause that."
        )
    reasons = {tier: machine.why_not(tier, hardware["gpus"]) for tier in machine.TIERS}
    return {
        "ok": not problems,
        "problems": problems,
        "warnings": gpu_stack.remarks(),
        "driver": gpu_stack.driver_version(),
        "versions": versions,
        "optional": machine.versions(("deepspeed", "bitsandbytes", "torchao", "transformer-engine")),
        "hardware": hardware,
        "compiler": next((name for name in ("g++", "clang++", "c++") if shutil.which(name)), None),
        "two_ranks": {"ok": works, "detail": detail},
        "tiers": {tier: {"runs": reason is None, "reason": reason} for tier, reason in reasons.items()},
    }
