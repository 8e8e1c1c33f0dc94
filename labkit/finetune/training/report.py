"""Write a run's report.json, and print its closing lines."""

from __future__ import annotations

import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from labkit import machine, planner
from labkit.errors import UserError
from labkit.finetune.data import workload
from labkit.finetune.training import checkpoints, folders
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.inputs import Tokenized
from labkit.finetune.training.preparation import Preparation
from labkit.planner import Plan, cards
from labkit.ranks.api import all_gather_object

_PLAN_KEYS = (
    "options",
    "total_params",
    "trainable_params",
    "model_state_bytes",
    "peak_bytes",
    "traffic_bytes",
    "breakdown",
)


@dataclass(kw_only=True)
class Outcome:
    """The results that a loop hands over for the report."""

    total_params: int
    trainable_params: int
    losses: list[float]
    grad_norms: list[float]
    tokens_per_second: float | None
    ranks: list[dict[str, Any]]  # from `describe_ranks`
    sample: dict[str, Any]  # from `describe_sample`
    details: dict[str, Any]  # the keys that only this loop's reports have
    model_config: dict[str, Any]
    has_unplanned_weights: bool = False  # the loop trains weights that the options do not show


def peak_memory() -> dict[str, Any]:
    """Return this rank's peak memory so far, and how it was measured."""
    if torch.cuda.is_available():
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(),  # with the free blocks that the allocator keeps
            "peak_method": "torch.cuda.max_memory_allocated",
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        "peak_method": "the process's peak resident memory, which includes Python and the libraries",
    }


def describe_ranks(**facts: Any) -> list[dict[str, Any]]:
    """Return every rank's `facts`, with its peak memory so far. Every rank must call this."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return all_gather_object({"rank": rank, **facts, **peak_memory()})


def describe_sample(input_ids: list[int], logits: torch.Tensor) -> dict[str, Any]:
    """Return a few logits at the sample's last token. `logits` is [1, at least len(input_ids), vocabulary]."""
    return {"input_ids": input_ids, "last_logits": logits[0, len(input_ids) - 1, :32].float().tolist()}


def write(
    folder: Path,
    config: RunConfig,
    data: dict[str, Tokenized],
    outcome: Outcome,
    *,
    eval_losses: list[dict[str, Any]],
    resumed_from: Path | None,
    preparation: Preparation,
) -> None:
    speed = _speed(config, data["train"].rows.row_lengths, outcome)
    saved = [*checkpoints.sealed(folder)[-1:], folder / "final"]
    prepared = {"masks": preparation.masks, "preparation": preparation.name}
    report = {
        "strategy": config.strategy,
        "world_size": config.layout.world_size,
        "total_params": outcome.total_params,
        "trainable_params": outcome.trainable_params,
        "losses": outcome.losses,
        "grad_norms": outcome.grad_norms,
        "eval_losses": eval_losses,
        "tokens_per_second": outcome.tokens_per_second,
        "ranks": outcome.ranks,
        **outcome.details,
        "resumed_from": str(resumed_from) if resumed_from else None,
        "sample": outcome.sample,
        "plan": _plan(config, data["train"].rows.longest, outcome),
        "speed": speed,
        "data": data["train"].facts | prepared,
        "eval_data": data["eval"].facts | prepared if "eval" in data else None,
        "checkpoints": {path.name: checkpoints.file_sizes(path) for path in saved},
        "options": config.as_flags(),
        "versions": machine.versions(),
        "hardware": machine.hardware(),
    }
    folders.write_report(folder, report)
    fullest = max(outcome.ranks, key=lambda rank: rank["peak_bytes"])
    if "peak_reserved_bytes" in fullest:
        allocated, reserved = fullest["peak_bytes"] / 1e9, fullest["peak_reserved_bytes"] / 1e9
        print(
            f"At its peak, the fullest GPU had {allocated:,.1f} GB in tensors, and PyTorch had reserved {reserved:,.1f} GB."
        )
    if "range" in speed and outcome.tokens_per_second:
        low, high = speed["range"]
        print(f"{outcome.tokens_per_second:,.0f} tokens a second. The planner's estimate is {low:,.0f} to {high:,.0f}.")
    if len(eval_losses) > 1:
        print(_best_in_words(folder, eval_losses))
    print(f"Saved the model in {folder / 'final'} and the report in {folder / 'report.json'}", flush=True)


def _best_in_words(folder: Path, eval_losses: list[dict[str, Any]]) -> str:
    best = min(eval_losses, key=lambda entry: entry["loss"])
    checkpoint = folder / f"checkpoint-{best['step']}"
    if best is eval_losses[-1]:
        where = "the last step"
    elif checkpoint in checkpoints.sealed(folder):
        where = f"which is in {checkpoint}"
    else:
        where = "which has no checkpoint"
    return f"The lowest validation loss was {best['loss']:.4f}, at step {best['step']}, {where}."


def _planned(config: RunConfig, outcome: Outcome, **options: Any) -> Plan:
    plan = planner.plan(outcome.model_config, **config.plan_options() | options)
    may_differ = config.settings or outcome.has_unplanned_weights
    if may_differ and plan.trainable_params != outcome.trainable_params:
        raise UserError("The adapter's settings change which weights train, and the planner does not know them.")
    return plan


def _plan(config: RunConfig, seq_len: int, outcome: Outcome) -> dict[str, Any]:
    """Return the planner's figures for a batch of the longest rows."""
    try:
        plan = _planned(config, outcome, seq_len=seq_len).to_dict()
    except UserError as error:
        return {"unavailable": str(error)}
    return {key: plan[key] for key in _PLAN_KEYS}


def _speed(config: RunConfig, lengths: list[int], outcome: Outcome) -> dict[str, Any]:
    """Return the measured speed and the planner's estimate. Both count only tokens that are not padding."""
    measured = {"measured_tokens_per_second": outcome.tokens_per_second}
    gpus = machine.hardware()["gpus"] if torch.cuda.is_available() else []
    if not gpus:
        return measured | {"unavailable": "The planner estimates speed on GPUs, and this run had none."}
    gpu = cards.recognise(gpus[0]["name"], gpus[0]["memory_bytes"])
    work = workload.of_lengths(lengths, config.batch, config.seq_len)
    try:
        speed = _planned(config, outcome, gpu=gpu, mean_length=work.mean_length).speed
    except UserError as error:
        return measured | {"unavailable": str(error)}
    if speed is None:
        return measured | {"unavailable": f"The planner has no figures for the {gpus[0]['name']}."}
    estimate = speed.tokens_per_second * work.mean_tokens / work.mean_length
    return measured | {
        "estimated_tokens_per_second": estimate,
        "range": list(speed.range_of(estimate)),
        "gpu": gpu,
        "bottleneck": speed.timing.bottleneck,
    }
