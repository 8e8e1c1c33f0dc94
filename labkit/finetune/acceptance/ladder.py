"""The part `ladder`: time each step of NVIDIA's ladder of speed-ups, on a Mixtral at half its width."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Any

from labkit import kernel_support, machine, planner
from labkit.finetune.acceptance import random_models
from labkit.finetune.acceptance.checks import IN_16_BITS, Check, CurveTolerance, Finding, compare_curves
from labkit.finetune.acceptance.experts import require_kernel
from labkit.finetune.acceptance.rig import Rig
from labkit.finetune.training import folders
from labkit.kernel_support import KernelChoice

_HALF_WIDTH = {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 16, "num_key_value_heads": 4}
_BATCH = 2  # rows on each card
_WARMUP_STEPS, _TIMED_STEPS = 3, 9
_IN_8_BITS = CurveTolerance(loss=0.1, grad_norm=0.25)


def checks(rig: Rig) -> list[Check]:
    choices = [KernelChoice(*rung) for rung in kernel_support.ladder_for(machine.capability())]
    return [Check(f"{c.experts}, {c.precision}", partial(_compare, rig, c, choices)) for c in choices]


def _model_and_length(rig: Rig) -> tuple[dict[str, Any], int]:
    """Return a config with as many layers as fit, and the length of a row. Four layers at most keep saving short."""
    if rig.is_rehearsal:
        return planner.config_of("tiny-mixtral"), 64
    for depth in (4, 2, 1):
        config = planner.config_of("Mixtral-8x7B") | _HALF_WIDTH | {"head_dim": 128, "num_hidden_layers": depth}
        if planner.plan(config, gpu=machine.card_size(), precision="fp32", batch=_BATCH, optimizer="adamw-fused").fits:
            break
    return config, 2048


def _time(rig: Rig, choice: KernelChoice) -> dict[str, Any]:
    """Run one rung. All rungs take the same global batch. As in NVIDIA's ladder, the rung `hf` is one process."""
    config, seq_len = _model_and_length(rig)
    cards = max(1, rig.cards - rig.cards % 2)  # EP groups are pairs
    ranks = 1 if choice.experts == "hf" else cards
    words = ["-m", "labkit.expert_sft", "--model", random_models.saved(rig, config), "--dataset", "builtin-long"]
    words += ["--experts", choice.experts, "--precision", choice.precision, "--ep-size", min(2, ranks)]
    words += ["--max-length", seq_len, "--batch", _BATCH, "--grad-accum", cards // ranks, "--output-dir", "out"]
    words += ["--warmup-steps", _WARMUP_STEPS, "--max-steps", _WARMUP_STEPS + _TIMED_STEPS]
    words += ["--learning-rate", 1e-12]  # no weight moves, so a rung with master weights has the same curve

    folder = rig.new_folder()
    if ranks == 1:
        rig.run("python", words, folder)
    else:
        rig.run("torchrun", ["--nproc-per-node", ranks, "--rdzv-backend", "loopback", *words], folder)
    report = folders.read_report(folder / "out")
    shutil.rmtree(folder)  # the trained model takes gigabytes
    return report


def _compare(rig: Rig, choice: KernelChoice, ladder: list[KernelChoice]) -> Finding:
    """Time a rung, and compare its curve with the first rung's. The first rung's is compared with the second's."""
    require_kernel(choice)
    neighbour = ladder[1] if choice == ladder[0] else ladder[0]
    first, report, other = (rig.once(rung, partial(_time, rig, rung)) for rung in (ladder[0], choice, neighbour))
    figures = {name: report[name] for name in ("total_params", "world_size", "ep_size", "step_ms", "median_step_ms")}
    figures["speed_up"] = first["median_step_ms"] / report["median_step_ms"]
    tolerance = _IN_8_BITS if choice.precision in ("fp8", "mxfp8") else IN_16_BITS
    return Finding(compare_curves(report, other, tolerance), figures)
