"""Build this rank's part of a model: transformers' own, with our experts and attention put in from outside."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from labkit.errors import UserError
from labkit.training.experts import kernels
from labkit.training.experts.dispatch import ParallelExperts
from labkit.training.experts.mesh import Mesh
from labkit.training.experts.rungs import Rung

FAMILIES = ("mixtral", "qwen3_moe")
ATTENTION = "labkit_documents"


def _attend_by_document(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    *,
    documents: list[int],
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> Any:
    """Causal attention within each document of one packed row. A mask over the whole row would grow with its square."""
    pieces = zip(*(tensor.split(documents, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [
        F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=True)
        for q, k, v in pieces
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


transformers.AttentionInterface.register(ATTENTION, _attend_by_document)


def expert_count(config: Any, max_length: int) -> int:
    if config.model_type not in FAMILIES:
        raise UserError(
            f"labkit.expert_sft trains Mixtral and Qwen3-MoE models, and this is a {config.model_type}: use labkit.sft."
        )
    if (getattr(config, "sliding_window", None) or max_length) < max_length:
        raise UserError(
            f"This model attends to a window of {config.sliding_window} tokens: keep --max-length within it."
        )
    if config.hidden_act != "silu":
        raise UserError(f"The experts here use SiLU, and this model's use {config.hidden_act}.")
    return config.num_local_experts


def _linear(rung: Rung, dtype: torch.dtype, device: torch.device) -> kernels.Linear:
    if rung.engine:
        from labkit.training.experts import engine

        return engine.linear(dtype, device)
    layer: Any = nn.Linear
    if rung.emulated:
        try:
            from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
            from torchao.quantization.quantize_.common import KernelPreference
        except ImportError:
            raise UserError("Emulated MXFP8 needs torchao 0.18: install labkit's sharding extra.") from None
        layer = functools.partial(MXFP8Linear, kernel_preference=KernelPreference.EMULATED)
    return lambda inputs, outputs: layer(inputs, outputs, bias=False, dtype=dtype, device="meta").to_empty(
        device=device
    )


def kernel(
    rung: Rung, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device
) -> kernels.Kernel:
    """Its weights are not yet set."""
    multiple = max(rung.alignment, 16 // dtype.itemsize * (rung.experts == "grouped"))
    if hidden % multiple or inner % multiple:
        raise UserError(
            f"{rung.experts} in {rung.precision} needs widths that {multiple} divides, not {hidden} and {inner}."
        )
    if rung.experts.endswith("loop"):
        return kernels.Loop(experts, hidden, inner, _linear(rung, dtype, device), rung.alignment)
    if rung.experts == "grouped":
        return kernels.Grouped(experts, hidden, inner, dtype, device)
    from labkit.training.experts import engine

    if rung.experts == "te-fused":
        return engine.Fused(experts, hidden, inner, dtype, device)
    return engine.Grouped(experts, hidden, inner, dtype, device, rung.alignment)


def empty_model(config: Any, rung: Rung, mesh: Mesh, dtype: torch.dtype, device: torch.device) -> Any:
    """With memory for this rank's experts only, and no weights yet."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=ATTENTION)
    shapes = {}
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            shapes[layer], layer.mlp.experts = layer.mlp.experts.down_proj.shape, None
    model.to_empty(device=device).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)  # its tables are in no checkpoint
    for layer, (experts, hidden, inner) in shapes.items():
        own = kernel(rung, experts // mesh.ep_size, hidden, inner, dtype, device)
        layer.mlp.experts = ParallelExperts(own, experts, mesh)
    for layer in model.model.layers if rung.engine or rung.emulated else ():
        for name, old in list(layer.self_attn.named_children()):
            if isinstance(old, nn.Linear) and old.bias is None:
                setattr(layer.self_attn, name, _linear(rung, dtype, device)(old.in_features, old.out_features))
    return model


def parallel_experts(model: Any) -> dict[str, ParallelExperts]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ParallelExperts)}


def dense_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Those that every rank holds."""
    spread = {id(p) for module in parallel_experts(model).values() for p in module.parameters()}
    return {name: p for name, p in model.named_parameters() if id(p) not in spread}
