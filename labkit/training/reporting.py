"""The parts of report.json that both trainers share."""

from __future__ import annotations

import argparse
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from labkit import machine, planner
from labkit.errors import UserError
from labkit.training import checkpoints, encoding, launch, runs
from labkit.training.conversations import Data


def ranks(**facts: Any) -> list[dict[str, Any]]:
    """Every rank's facts, and its peak memory so far. Every rank must call this."""
    if torch.cuda.is_available():
        peak, method = torch.cuda.max_memory_allocated(), "torch.cuda.max_memory_allocated"
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        method = "the process's peak resident memory, which includes Python and the libraries"
    mine = {"rank": dist.get_rank() if dist.is_initialized() else 0, **facts, "peak_bytes": peak, "peak_method": method}
    return everyones(mine)


def everyones(value: Any) -> list[Any]:
    """Each rank's value, by rank."""
    values = [value] * launch.world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def prediction(
    config: dict[str, Any], options: argparse.Namespace, encoded: encoding.Encoded, **setup: Any
) -> dict[str, Any]:
    """The planner's figures for a batch of the longest rows."""
    setup |= {name: getattr(options, name) for name in ("batch", "grad_accum", "checkpointing")}
    try:
        plan = planner.plan(
            config, gpus=launch.world_size(), seq_len=max(len(row["input_ids"]) for row in encoded.rows), **setup
        )
    except UserError as error:
        return {"unavailable": str(error)}
    keep = (
        "total_params",
        "trainable_params",
        "model_state_bytes",
        "peak_bytes",
        "breakdown",
        "traffic_bytes",
        "options",
    )
    return {name: value for name, value in plan.to_dict().items() if name in keep}


def write(folder: Path, options: argparse.Namespace, data: Data, encoded: encoding.Encoded, **facts: Any) -> None:
    saved = checkpoints.whole(folder)
    report = {
        "world_size": launch.world_size(),
        **facts,
        "data": {
            "format": data.format,
            "rows": len(data.examples),
            "sha256": data.sha256,
            "truncated": encoded.truncated,
            "nothing_to_learn": encoded.dropped,
        },
        "checkpoints": {path.name: checkpoints.layout(path) for path in [*saved[-1:], folder / "final"]},
        "options": vars(options),
        "versions": machine.versions(),
        "hardware": machine.hardware(),
    }
    runs.write_report(folder, report)
    print(f"Saved the model in {folder / 'final'} and the report in {folder / 'report.json'}", flush=True)
