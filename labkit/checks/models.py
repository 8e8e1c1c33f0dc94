"""Small models for checks to hand to answers, and one process's results on them."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import torch
from torch import nn

WIDTH = 7  # a prime, so that no world size divides a weight evenly


def mlp(kind: str = "plain", layers: int = 3, width: int = WIDTH) -> nn.Sequential:
    """`kind` is plain, frozen (the first weight does not train) or tied (two layers share one weight)."""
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
    """One process's gradients on the joined batch."""
    alone = copy.deepcopy(model)
    (scale * loss(alone, torch.cat(list(shards)))).backward()
    return gradients(alone)
