"""The part `trainers`: labkit.sft on one card must follow the loss curve that the CPU has in fp32."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from labkit.finetune.acceptance.checks import (
    IN_16_BITS,
    IN_FP32,
    Check,
    CurveTolerance,
    Finding,
    Measure,
    compare_curves,
)
from labkit.finetune.acceptance.rig import STEPS, Rig, require

_VALIDATED = ("--eval-dataset", "builtin", "--eval-steps", STEPS // 2)
_FULL = _VALIDATED
_PACKED = ("--packing", "--max-length", 128, *_VALIDATED)
_LORA = ("--variant", "lora", "--save-steps", STEPS // 2, *_VALIDATED)
_QLORA = ("--variant", "qlora", *_VALIDATED)
_MOE_LORA = ("--model", "tiny-moe", "--variant", "moe-lora", *_VALIDATED)

# A resumed run repeats the same arithmetic, but a card may add in another order each time.
AFTER_RESUMING = CurveTolerance(loss=2e-3, grad_norm=2e-2)
AFTER_MERGING = 0.05  # the largest difference in a logit, as a share of the largest logit


def checks(rig: Rig) -> list[Check]:
    usual = rig.usual_precision
    return [
        Check(f"LoRA, {usual}", partial(_curve, rig, _LORA, usual)),
        Check(f"QLoRA, {usual}", partial(_curve, rig, _QLORA, usual)),
        Check("full, fp32", partial(_curve, rig, _FULL, "fp32")),
        Check(f"full with packing, {usual}", partial(_curve, rig, _PACKED, usual)),
        Check(f"MoE-LoRA, {usual}", partial(_curve, rig, _MOE_LORA, usual)),
        Check("full, fp16", partial(_curve, rig, _FULL, "fp16")),
        Check("LoRA resumes on its own curve", partial(_resume, rig)),
        Check("LoRA merges into the model that trained", partial(_merge, rig, _LORA)),
        Check("QLoRA merges into the model that trained", partial(_merge, rig, _QLORA)),
    ]


def _on_card(rig: Rig, flags: tuple[Any, ...], precision: str) -> tuple[Path, dict[str, Any]]:
    if "qlora" in flags:
        require("bitsandbytes")
    # Checkpointing is a card's default. It is named here so that a rehearsal has it too.
    return rig.once((flags, precision), lambda: rig.train(*flags, "--precision", precision, "--checkpointing"))


def _curve(rig: Rig, flags: tuple[Any, ...], precision: str) -> Finding:
    _, report = _on_card(rig, flags, precision)
    measures = compare_curves(report, rig.reference(*flags), IN_FP32 if precision == "fp32" else IN_16_BITS)
    return Finding(measures, {name: report[name] for name in ("losses", "attention", "skipped_steps")})


def _resume(rig: Rig) -> Finding:
    folder, unbroken = _on_card(rig, _LORA, rig.usual_precision)
    halfway = folder / f"checkpoint-{STEPS // 2}"
    _, resumed = rig.train(*_LORA, "--precision", rig.usual_precision, "--checkpointing", "--resume", halfway)
    if not resumed["resumed_from"]:
        raise RuntimeError("The run began again, and did not resume.")
    return Finding(compare_curves(resumed, unbroken, AFTER_RESUMING))


def _merge(rig: Rig, flags: tuple[Any, ...]) -> Finding:
    run, report = _on_card(rig, flags, rig.usual_precision)
    folder = rig.new_folder()
    rig.run("python", ["-m", "labkit", "merge", run, "--out", "merged"], folder)
    gap = rig.call(logit_gap, folder / "merged", report["sample"], on_cpu=True)
    return Finding([Measure("logits", gap, AFTER_MERGING)])


@torch.no_grad()
def logit_gap(folder: Path, sample: dict[str, Any]) -> float:
    """Compare a saved model in plain transformers with the logits that a run computed at its end."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = torch.tensor(sample["last_logits"])
    logits = model(torch.tensor([sample["input_ids"]])).logits[0, -1, : len(wanted)]
    return ((logits - wanted).abs().max() / wanted.abs().max()).item()
