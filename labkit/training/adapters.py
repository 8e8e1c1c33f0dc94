"""Choose what LoRA adapts from the model's structure, whatever its family calls the parts."""

from __future__ import annotations

import re
from typing import Any

import torch
from peft import LoraConfig

from labkit.errors import UserError, did_you_mean
from labkit.planner import meta
from labkit.planner.adapters import expert_rank


def _in_layers(model: Any) -> dict[str, Any]:
    """Each module inside a decoder layer, by its name within the layer."""
    return {name: module for layer in meta.decoder_layers(model) for name, module in layer.named_modules()}


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves an empty tensor in its place


def fused_experts(model: Any) -> dict[str, int]:
    """The weights that stack one matrix for each expert, and how many they stack."""
    return {
        f"{name}.{own}": shape_of(parameter)[0]
        for name, module in _in_layers(model).items()
        for own, parameter in module.named_parameters(recurse=False)
        if len(shape_of(parameter)) == 3 and not isinstance(module, torch.nn.Conv1d)
    }


def lora_config(model: Any, variant: str, rank: int, alpha: float, targets: list[str] | None = None) -> LoraConfig:
    """PEFT's own `all-linear` takes experts and router in one family and not in the next, so we name each target."""
    linear = [
        name
        for name, module in _in_layers(model).items()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and not re.search(r"(^|\.)(gate|router)(\.|$)", name)
    ]
    experts = fused_experts(model)
    known = {name.rpartition(".")[2] for name in linear}
    for target in targets or ():
        if target not in known:
            advice = ": fused experts take --variant moe-lora" if experts else did_you_mean(target, known)
            raise UserError(
                f"The LoRA target {target} matches no linear layer{advice}. There are {', '.join(sorted(known))}."
            )
    if targets:
        linear = [name for name in linear if name.rpartition(".")[2] in targets]
    options: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "task_type": "CAUSAL_LM"}
    if variant == "moe-lora":
        if not experts:
            raise UserError("moe-lora adapts fused experts, and this model has none: use --variant lora.")
        linear = [name for name in linear if targets or "att" in name.lower()]
        ranks = {name: expert_rank(rank, count) for name, count in experts.items()}
        # An adapter's output is scaled by alpha / rank, so a lower rank alone would make it louder.
        alphas = {name: alpha * own / rank for name, own in ranks.items()}
        options.update(target_parameters=list(experts), rank_pattern=ranks, alpha_pattern=alphas)
    if not linear:
        raise UserError("LoRA found no linear layer to adapt in this model.")
    return LoraConfig(target_modules=linear, **options)
