"""The part `planner`: launch what the planner prints, at real sizes, and compare its memory and time with the run's."""

from __future__ import annotations

import shutil
from functools import partial
from typing import Any

from labkit import configs, machine, planner
from labkit.finetune.acceptance import random_models
from labkit.finetune.acceptance.checks import Check, Finding, Measure, Skipped
from labkit.finetune.acceptance.rig import Rig, require
from labkit.finetune.training import folders
from labkit.planner import Plan, cards, commands, headroom

_STEPS = 6
PLANNED_TOO_MUCH = 0.15  # as a share of the measured peak. A plan that is too high wastes money, but loses no run
# A rehearsal takes these sizes, whatever the model.
_SMALL = {"hidden_size": 256, "intermediate_size": 768, "moe_intermediate_size": 128, "vocab_size": 4096}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}

# The model, its most layers, and the planner's options. Each run has 2 rows of 2,048 tokens on a card.
_RUNS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "Qwen3-8B, LoRA": ("Qwen3-8B", 36, {"method": "lora"}),
    "Qwen3-8B, QLoRA": ("Qwen3-8B", 36, {"method": "qlora"}),
    "a few layers of Qwen3-8B, full": ("Qwen3-8B", 4, {}),
    "a few layers of Qwen3-30B-A3B, MoE-LoRA": ("Qwen3-30B-A3B", 4, {"method": "moe-lora"}),
    "Qwen3-8B, QLoRA under FSDP2": ("Qwen3-8B", 36, {"method": "qlora", "strategy": "fsdp2", "gpus": 2}),
    "a few layers of Qwen3-8B, full under FSDP2": ("Qwen3-8B", 4, {"strategy": "fsdp2", "gpus": 2}),
}


def checks(rig: Rig) -> list[Check]:
    return [Check(name, partial(_compare, rig, *run)) for name, run in _RUNS.items()]


def _config_that_fits(model: str, depth: int, options: dict[str, Any]) -> dict[str, Any]:
    """Return the model's config, with half as many layers until the run is sure to fit on this card."""
    while depth:
        config = planner.config_of(model) | {"num_hidden_layers": depth}
        plan = planner.plan(config, **options | {"gpu": machine.card_size()})
        can_be_built = 2 * plan.total_params < 0.8 * (plan.card_bytes or 0)  # in bf16, on one card
        if plan.fits and can_be_built:
            return config
        depth //= 2
    raise Skipped("not even one layer is sure to fit on this card")


def _compare(rig: Rig, model: str, depth: int, options: dict[str, Any]) -> Finding:
    rig.require_cards(options.get("gpus", 1))
    if options.get("method") == "qlora":
        require("bitsandbytes")
    options = options | {"batch": 2, "precision": rig.usual_precision}
    if rig.is_rehearsal:
        config = planner.config_of(model) | _SMALL | {"num_hidden_layers": 2, "num_experts": 16}
        options["seq_len"] = 128
    else:
        config = _config_that_fits(model, depth, options)
        card = machine.hardware()["gpus"][0]
        options["gpu"] = cards.recognise(card["name"], card["memory_bytes"])  # None for a card that it does not know
    plan = planner.plan(random_models.saved(rig, config), **options)
    return judge(plan, _launch(rig, plan))


def _launch(rig: Rig, plan: Plan) -> dict[str, Any]:
    folder = rig.new_folder()
    random_models.require_disk(rig, 4 * plan.trainable_params)  # the run saves them in fp32
    config_options = commands.config_options(plan)
    _, *words = commands.launch_words(plan)
    words += ["--dataset", commands.LONG_DATASET, "--max-steps", str(_STEPS), "--output-dir", "out"]
    if rig.is_rehearsal:  # a CPU has other defaults, and no allocator that counts
        config_options["device"] = "cpu"
        words += ["--precision", plan.setup.precision, "--checkpointing"]
        words.insert(words.index("-m") + 1, "labkit.finetune.acceptance.counted")
    configs.write(folder / "configs", **config_options)
    rig.run("accelerate", words, folder)
    report = folders.read_report(folder / "out")
    shutil.rmtree(folder)
    return report


def judge(plan: Plan, report: dict[str, Any]) -> Finding:
    peak = max(rank["peak_bytes"] for rank in report["ranks"])
    measures = [
        Measure("peak above the plan", max(0, peak / plan.peak_bytes - 1), headroom.ERROR[plan.evidence]),
        Measure("plan above the peak", max(0, plan.peak_bytes / peak - 1), PLANNED_TOO_MUCH),
    ]
    figures = {
        "layers": plan.shape.depth,
        "options": plan.to_dict()["options"],
        "planned_bytes": plan.peak_bytes,
        "peak_bytes": peak,
        "tokens_per_second": report["tokens_per_second"],
    }
    if reserved := max(rank.get("peak_reserved_bytes", 0) for rank in report["ranks"]):
        figures["peak_reserved_bytes"] = reserved
        share_of_need = (reserved + headroom.CONTEXT_BYTES) / plan.needed_bytes
        measures.append(Measure("reserved memory over the plan with its headroom", share_of_need, 1))
    if plan.speed:
        figures["planned_tokens_per_second"] = plan.speed.tokens_per_second
        ratio = report["tokens_per_second"] / plan.speed.tokens_per_second
        _, widest = plan.speed.range_of(1)
        measures.append(Measure("factor between the speed and the plan's", max(ratio, 1 / ratio), widest))
    return Finding(measures, figures)
