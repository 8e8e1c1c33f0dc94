"""Choose what LoRA adapts from the model's structure, whatever its family calls the parts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from labkit.errors import UserError, did_you_mean
from labkit.planner import meta
from labkit.planner.adapters import expert_rank


def _in_layers(model: Any) -> dict[str, Any]:
    """Return each module inside a decoder layer, by its name within the layer."""
    return {name: module for layer in meta.decoder_layers(model) for name, module in layer.named_modules()}


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return a parameter's unsharded shape. Private API: under ZeRO-3, only `ds_shape` holds it."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def fused_experts(model: Any) -> dict[str, int]:
    """Return the names of the weights that stack one matrix for each expert, each with its number of experts."""
    found = {}
    for name, module in _in_layers(model).items():
        for own_name, parameter in module.named_parameters(recurse=False):
            shape = full_shape(parameter)
            if len(shape) == 3 and not isinstance(module, torch.nn.Conv1d):
                found[f"{name}.{own_name}"] = shape[0]
    return found


def _linear_layers(model: Any) -> list[str]:
    """Return the names of the linear layers, except the routers. GPT-2 calls its linear layer Conv1D."""
    return [
        name
        for name, module in _in_layers(model).items()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and not re.search(r"(^|\.)(gate|router)(\.|$)", name)
    ]


def _named_layers(model: Any, targets: Sequence[str]) -> list[str]:
    leaf_of = {name: name.rpartition(".")[2] for name in _linear_layers(model)}
    known = sorted(set(leaf_of.values()))
    for target in targets:
        if target not in known:
            advice = ": fused experts take --variant moe-lora" if fused_experts(model) else did_you_mean(target, known)
            raise UserError(f"The LoRA target {target} matches no linear layer{advice}. There are {', '.join(known)}.")
    return [name for name, leaf in leaf_of.items() if leaf in targets]


def _expert_options(model: Any, rank: int, alpha: float) -> dict[str, Any]:
    experts = fused_experts(model)
    if not experts:
        raise UserError("moe-lora adapts fused experts, and this model has none: use --variant lora.")
    ranks = {name: expert_rank(rank, count) for name, count in experts.items()}
    # An adapter's output is scaled by alpha / rank, so alpha must fall with the rank to keep that scale.
    alphas = {name: alpha * own_rank / rank for name, own_rank in ranks.items()}
    return {"target_parameters": list(experts), "rank_pattern": ranks, "alpha_pattern": alphas}


def lora_config(model: Any, method: str, rank: int, alpha: float, targets: Sequence[str] = (), **others: Any) -> Any:
    """Return PEFT's config, with each target named. Its `all-linear` takes experts and routers in some families only."""
    from peft import LoraConfig

    if targets:
        layers = _named_layers(model, targets)
    elif method == "moe-lora":
        layers = [name for name in _linear_layers(model) if "att" in name.lower()]
    else:
        layers = _linear_layers(model)
    on_experts = _expert_options(model, rank, alpha) if method == "moe-lora" else {}
    if not layers:
        raise UserError("LoRA found no linear layer to adapt in this model.")
    return LoraConfig(r=rank, lora_alpha=alpha, task_type="CAUSAL_LM", target_modules=layers, **on_experts, **others)
