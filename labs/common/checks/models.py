"""Small models for checks to hand to answers, and one process's results on them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

WIDTH = 7  # a prime, so that no world size divides a weight evenly


def mlp(kind: str = "plain", layers: int = 3, width: int = WIDTH) -> nn.Sequential:
    """Make an MLP. `kind` is plain, frozen (the first weight does not train) or tied (two layers share one weight)."""
    linears = [nn.Linear(width, width, dtype=torch.float64) for _ in range(layers)]
    if kind == "frozen":
        linears[0].weight.requires_grad_(False)
    if kind == "tied":
        linears[-1].weight = linears[0].weight
    return nn.Sequential(*[part for linear in linears for part in (linear, nn.Tanh())])


def batches(count: int, rows: int = 3, width: int = WIDTH) -> list[torch.Tensor]:
    return [torch.randn(rows, width, dtype=torch.float64) for _ in range(count)]


def loss(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return (model(x) - x.flip(1)).square().mean()


def gradients(model: nn.Module) -> dict[str, torch.Tensor | None]:
    return {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def mean_gradients(
    model: nn.Module, shards: Iterable[torch.Tensor], scale: float = 1
) -> dict[str, torch.Tensor | None]:
    """Return one process's gradients on all the shards together."""
    alone = copy.deepcopy(model)
    (scale * loss(alone, torch.cat(list(shards)))).backward()
    return gradients(alone)


def moe_block(experts: int, top_k: int, *, hidden: int = 8, inner: int = 6) -> Any:
    """Make transformers' own mixture-of-experts block, with random weights."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    sizes = {
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
    }
    block = Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="eager")
    ).double()
    for p in block.parameters():
        torch.nn.init.normal_(p, std=0.5)
    return block
