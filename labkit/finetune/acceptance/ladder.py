"""The part `ladder`: time each step of NVIDIA's ladder of speed-ups, on a Mixtral at half its width."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Any

from labkit import kernel_support, machine, planner
from labkit.finetune.acceptance import random_models
from labkit.finetune.acceptance.checks import Check, Finding, Measure, largest
from labkit.finetune.acceptance.experts import require_kernel
from labkit.finetune.acceptance.rig import Rig
from labkit.finetune.training import folders
from labkit.kernel_support import KernelChoice

_HALF_WIDTH = {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 16, "num_key_value_heads": 4}
_BATCH = 2  # rows on each card
_WARMUP_STEPS, _TIMED_STEPS = 3, 9
LOSS_TOLERANCE = 0.03  # the largest difference from the first rung's loss, as a share of that loss


def checks(rig: Rig) -> list[Check]:
    choices = [KernelChoice(*rung) for rung in kernel_support.ladder_for(machine.capability())]
    return [Check(f"{c.experts}, {c.precision}", partial(_compare, rig, c, choices[0])) for c in choices]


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
    words += ["--learning-rate", 1e-6]  # so low that the rungs with master weights stay near those without

    folder = rig.new_folder()
    if ranks == 1:
        rig.run("python", words, folder)
    else:
        rig.run("torchrun", ["--nproc-per-node", ranks, "--rdzv-backend", "loopback", *words], folder)
    report = folders.read_report(folder / "out")
    shutil.rmtree(folder)  # the trained model takes gigabytes
    return report


def _compare(rig: Rig, choice: KernelChoice, first_rung: KernelChoice) -> Finding:
    require_kernel(choice)
    baseline = rig.once(first_rung, partial(_time, rig, first_rung))
    report = rig.once(choice, partial(_time, rig, choice))
    figures = {name: report[name] for name in ("total_params", "world_size", "ep_size", "step_ms", "median_step_ms")}
    figures["speed_up"] = baseline["median_step_ms"] / report["median_step_ms"]
    if choice == first_rung:  # there is no rung below it to compare with, but its loss must not rise
        return Finding(
            [Measure("rise of the loss", report["losses"][-1] / report["losses"][0] - 1, LOSS_TOLERANCE)], figures
        )
    losses = zip(report["losses"], baseline["losses"], strict=True)
    gap = largest(abs(own / wanted - 1) for own, wanted in losses)
    return Finding([Measure("loss", gap, LOSS_TOLERANCE)], figures)
