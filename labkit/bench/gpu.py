"""`labkit bench --gpu`: everything that needs a card, within a time limit, with a list of what was skipped."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import labkit
from labkit import machine, planner, processes
from labkit.bench import Skipped
from labkit.planner import Plan, trace
from labkit.ranks import memory
from labkit.training import models, runs, tiny
from labkit.training.experts import rungs

SECONDS = 540  # with the imports, under ten minutes
_PEAKS: list[dict[str, Any]] = [
    {"method": "full", "precision": "bf16"},
    {"method": "full", "precision": "mixed", "batch": 4, "checkpointing": False},
    {"method": "lora", "precision": "bf16", "batch": 4},
    {"method": "lora", "precision": "mixed", "checkpointing": False},
]


def _real_peak(rank: int, world_size: int, config: dict[str, Any], plan: Plan) -> int:
    device = labkit.device()
    with device:
        model = trace.build(config, plan)
    if plan.setup.fsdp:
        trace.shard(model, plan, torch.distributed.init_device_mesh(device.type, (world_size,)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=True)
    trace.step(model, optimizer, plan)
    if device.type == "cpu":
        with memory.Tracker(model, optimizer) as tracker:
            trace.step(model, optimizer, plan)
        return tracker.peak
    torch.cuda.reset_peak_memory_stats()
    trace.step(model, optimizer, plan)
    return torch.cuda.max_memory_allocated()


def peak(config: dict[str, Any], options: dict[str, Any], seconds: float) -> dict[str, Any]:
    """The planner against a real step, with random weights. The loss is full, which needs no TRL."""
    plan, cards = planner.plan(config, loss="full", **options), machine.hardware()["gpus"]
    if cards and plan.needed_bytes > cards[0]["memory_bytes"]:
        raise Skipped("it would not fit this card")
    measured = max(
        labkit.spawn(
            _real_peak, config, plan, world_size=plan.setup.gpus, backend="nccl" if cards else "gloo", timeout=seconds
        )
    )
    return {
        "options": options,
        "planned_bytes": plan.peak_bytes,
        "measured_bytes": measured,
        "error": plan.peak_bytes / measured - 1,
    }


def _python(words: list[Any], ranks: int, seconds: float) -> str:
    launcher = ["torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "loopback", "-m"] * (ranks > 1)
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, launcher + words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        finally:
            if process.poll() is None:
                processes.end_tree(process.pid)
    if process.returncode:
        raise RuntimeError(errors.strip()[-1500:])
    return out


def mixtral(folder: Path, config: dict[str, Any], seq_len: int) -> None:
    """Random weights, and text of full length."""
    models.quieten()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        tiny.model("tiny-mixtral", **config, dtype="bfloat16").save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    tiny.tokenizer().save_pretrained(folder / "model")
    (folder / "text.txt").write_text("\n".join(" ".join(str(n * i) for i in range(seq_len)) for n in range(1, 33)))


def rung(folder: Path, experts: str, precision: str, ranks: int, seq_len: int, seconds: float) -> dict[str, Any]:
    """Every rung takes the same global batch. The baseline is one process, as NVIDIA's is."""
    if reason := rungs.why_not(experts, precision, *rungs.machine()):
        raise Skipped(reason)
    started, out = 1 if experts == "hf" else ranks, folder / f"{experts}-{precision}"
    words = ["labkit.expert_sft", "--model", folder / "model", "--dataset", folder / "text.txt", "--output-dir", out]
    words += ["--experts", experts, "--precision", precision, "--ep-size", min(2, started), "--max-length", seq_len]
    _python(
        [*words, "--batch", 2, "--grad-accum", ranks // started, "--max-steps", 12, "--warmup-steps", 3],
        started,
        seconds,
    )
    return {
        name: value
        for name, value in runs.read_report(out).items()
        if name in ("median_step_ms", "step_ms", "losses", "ranks", "ep_size")
    }


def run() -> dict[str, Any]:
    hardware, deadline = machine.hardware(), time.monotonic() + SECONDS
    report: dict[str, Any] = {
        "format_version": 1,
        "hardware": hardware,
        "versions": machine.versions(),
        "results": {},
        "skipped": {},
        "failed": {},
    }
    cards = len(hardware["gpus"])
    ranks = cards if cards < 2 else cards // 2 * 2

    def attempt(name: str, work: Callable[[float], Any]) -> None:
        left = deadline - time.monotonic()
        try:
            if not cards or left < 20:
                raise Skipped("the time ran out" if cards else "this machine has no GPU")
            print(f"running {name} ...", file=sys.stderr, flush=True)
            report["results"][name] = work(left)
        except Skipped as reason:
            report["skipped"][name] = str(reason)
        except (RuntimeError, labkit.UserError, subprocess.TimeoutExpired) as error:
            report["failed"][name] = str(error)

    def measure(seconds: float) -> Any:
        if cards < 2:
            raise Skipped("it needs two GPUs")
        return json.loads(
            _python(
                ["labkit", "measure", "--width", 4096, "--batch", 1024, "--out", f"{scratch}/measure", "--json"],
                ranks,
                seconds,
            )
        )

    with tempfile.TemporaryDirectory() as scratch:
        dense = planner.config_of("Llama-3.2-3B") | {"num_hidden_layers": 4}
        for number, options in enumerate(
            [*_PEAKS, *[{"gpus": ranks, "strategy": "fsdp2", "batch": 2}] * (cards > 1)], 1
        ):
            attempt(f"planner {number}", functools.partial(peak, dense, options))
        attempt("measure", measure)
        # Mixtral at half its width: as many of its layers as fit, up to four, which keeps loading and saving short.
        sizes = {
            "hidden_size": 2048,
            "intermediate_size": 7168,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 128,
        }
        configs = [planner.config_of("Mixtral-8x7B") | sizes | {"num_hidden_layers": depth} for depth in (4, 2, 1)]
        room = hardware["gpus"][0]["memory_bytes"] if cards else 0
        report["mixtral"] = next(
            (c for c in configs if 1.5 * planner.plan(c, precision="bf16", batch=2).needed_bytes < room), configs[-1]
        )
        if cards:
            mixtral(Path(scratch), report["mixtral"], 2048)
        for experts, precision in rungs.LADDER:
            attempt(
                f"ladder {experts} {precision}", functools.partial(rung, Path(scratch), experts, precision, ranks, 2048)
            )
    return report
