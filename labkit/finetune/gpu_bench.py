"""`labkit bench --gpu` measures all that needs a card, within a time limit, and lists what it has skipped."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from labkit import files, formats, kernel_support, machine, noise, planner, processes
from labkit.errors import UserError
from labkit.finetune import trace
from labkit.finetune.models import tiny
from labkit.finetune.training import folders
from labkit.planner import Plan
from labkit.planner.cards import recognise
from labkit.ranks import api, memory

SECONDS = 540  # with the imports, under ten minutes
LADDER_SEQ_LEN = 2048
_PEAKS: list[dict[str, Any]] = [
    {"method": "full", "precision": "bf16"},
    {"method": "full", "precision": "mixed", "batch": 4, "checkpointing": False},
    {"method": "lora", "precision": "bf16", "batch": 4},
    {"method": "lora", "precision": "mixed", "checkpointing": False},
]


class Skipped(Exception):
    """A part cannot run on this machine. The message says why."""


def _real_step(rank: int, world_size: int, config: dict[str, Any], plan: Plan) -> tuple[int, float]:
    """Return the step's peak memory and its time in seconds."""
    device = api.device()
    with device:
        model = trace.build(config, plan)
    if plan.layout.uses_fsdp:
        trace.shard(model, plan, torch.distributed.init_device_mesh(device.type, (world_size,)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=True)
    trace.step(model, optimizer, plan)

    def whole_step() -> None:
        trace.step(model, optimizer, plan)
        if device.type == "cuda":
            torch.cuda.synchronize()  # Python runs ahead of the card

    if device.type == "cpu":
        with memory.Tracker(model, optimizer) as tracker:
            whole_step()
        return tracker.peak, timeit.timeit(whole_step, number=1)
    torch.cuda.reset_peak_memory_stats()
    whole_step()
    return torch.cuda.max_memory_allocated(), statistics.median(timeit.repeat(whole_step, number=1, repeat=5))


def peak(config: dict[str, Any], options: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Compare the plan with a real step on random weights. The step uses the full loss, which does not need TRL."""
    cards = machine.hardware()["gpus"]
    gpu = recognise(cards[0]["name"], cards[0]["memory_bytes"]) if cards else None
    plan = planner.plan(config, loss="full", gpu=gpu, **{"precision": "mixed"} | options)
    if cards and plan.needed_bytes > cards[0]["memory_bytes"]:
        raise Skipped("it would not fit this card")
    backend = "nccl" if cards else "gloo"
    steps = api.spawn(_real_step, config, plan, world_size=plan.layout.world_size, backend=backend, timeout=seconds)
    measured, measured_seconds = map(max, zip(*steps, strict=True))
    return {
        "options": options,
        "planned_bytes": plan.peak_bytes,
        "measured_bytes": measured,
        "error": plan.peak_bytes / measured - 1,
        "measured_seconds": measured_seconds,
        "planned_seconds": plan.step_seconds,  # None on a card that the planner has no figures for
        "planned_range": plan.to_dict()["ranges"]["step_seconds"] if gpu else None,
    }


def _run_module(words: list[Any], world_size: int, seconds: float) -> str:
    if world_size > 1:
        words = ["torch.distributed.run", "--nproc-per-node", world_size, "--rdzv-backend", "loopback", "-m", *words]
    command = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        finally:
            if process.poll() is None:
                processes.end_tree(process.pid)
    if process.returncode:
        raise RuntimeError(errors.strip()[-1500:])
    return out


def save_mixtral(folder: Path, config: dict[str, Any], seq_len: int) -> None:
    """Save a Mixtral with random weights, and a text file whose rows fill `seq_len`."""
    noise.quieten_hugging_face()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        tiny.model("tiny-mixtral", **config, dtype="bfloat16").save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    tiny.tokenizer().save_pretrained(folder / "model")
    lines = [" ".join(str(factor * i) for i in range(seq_len)) for factor in range(1, 33)]
    (folder / "text.txt").write_text("\n".join(lines))


def time_kernel(
    folder: Path, experts: str, precision: str, world_size: int, seq_len: int, seconds: float
) -> dict[str, Any]:
    """Time one rung of the ladder. All rungs take the same global batch, and as in NVIDIA's, `hf` is one process."""
    if reason := kernel_support.why_not(experts, precision, *kernel_support.this_machine()):
        raise Skipped(reason)
    started = 1 if experts == "hf" else world_size
    out = folder / f"{experts}-{precision}"
    words: list[Any] = ["labkit.expert_sft", "--model", folder / "model", "--dataset", folder / "text.txt"]
    words += ["--experts", experts, "--precision", precision, "--ep-size", min(2, started), "--max-length", seq_len]
    words += ["--batch", 2, "--grad-accum", world_size // started, "--max-steps", 12, "--warmup-steps", 3]
    _run_module([*words, "--output-dir", out], started, seconds)
    report = folders.read_report(out)
    return {name: report[name] for name in ("ep_size", "losses", "step_ms", "median_step_ms", "ranks", "speed")}


def _measure(folder: Path, world_size: int, seconds: float) -> Any:
    if world_size < 2:
        raise Skipped("it needs two GPUs")
    words = ["labkit", "measure", "--width", 4096, "--batch", 1024, "--out", folder / "measure", "--json"]
    return json.loads(_run_module(words, world_size, seconds))


def _mixtral_that_fits(card_bytes: int) -> dict[str, Any]:
    """Return a config of Mixtral at half its width, with as many layers as fit. Four at most keep saving short."""
    widths = {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 16, "num_key_value_heads": 4}
    for depth in (4, 2, 1):
        config = planner.config_of("Mixtral-8x7B") | widths | {"head_dim": 128, "num_hidden_layers": depth}
        if 1.5 * planner.plan(config, precision="bf16", batch=2).needed_bytes < card_bytes:
            break
    return config


def run(out: Path) -> dict[str, Any]:
    """Run every part, write the report to `out`, and return it."""
    hardware = machine.hardware()
    deadline = time.monotonic() + SECONDS
    cards = hardware["gpus"]
    world_size = len(cards)
    if world_size > 2:
        world_size -= world_size % 2  # EP groups are pairs
    report: dict[str, Any] = {
        "format_version": formats.GPU_BENCHMARK,
        "hardware": hardware,
        "versions": machine.versions(),
        "results": {},
        "skipped": {},
        "failed": {},
        "mixtral": _mixtral_that_fits(cards[0]["memory_bytes"] if cards else 0),
    }

    def attempt(name: str, work: Callable[..., Any], *args: Any) -> None:
        seconds_left = deadline - time.monotonic()
        try:
            if not cards:
                raise Skipped("this machine has no GPU")
            if seconds_left < 20:
                raise Skipped("the time ran out")
            print(f"running {name} ...", file=sys.stderr, flush=True)
            report["results"][name] = work(*args, seconds_left)
        except Skipped as reason:
            report["skipped"][name] = str(reason)
        except (RuntimeError, UserError, subprocess.TimeoutExpired) as error:
            report["failed"][name] = str(error)

    dense = planner.config_of("Llama-3.2-3B") | {"num_hidden_layers": 4}
    peaks = list(_PEAKS)
    if world_size > 1:
        peaks.append({"gpus": world_size, "strategy": "fsdp2", "batch": 2})
    for number, options in enumerate(peaks, 1):
        attempt(f"planner {number}", peak, dense, options)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        attempt("measure", _measure, folder, world_size)
        if cards:
            save_mixtral(folder, report["mixtral"], LADDER_SEQ_LEN)
        for experts, precision in kernel_support.ladder_for(machine.capability()):
            attempt(
                f"ladder {experts} {precision}", time_kernel, folder, experts, precision, world_size, LADDER_SEQ_LEN
            )
    files.write_atomic(out, json.dumps(report, indent=1))
    return report
