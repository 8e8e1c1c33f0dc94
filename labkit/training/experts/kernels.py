"""Ways to run one rank's experts on rows that are sorted by expert."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Linear = Callable[[int, int], nn.Module]  # (inputs, outputs) -> a layer with a `weight` and no bias


def swiglu(joined: torch.Tensor) -> torch.Tensor:
    gate, up = joined.chunk(2, dim=-1)
    return F.silu(gate) * up


def interleave(gate_up: torch.Tensor, block: int) -> torch.Tensor:
    """From all the gate's rows and then all of up's, to `block` of each in turn."""
    return gate_up.unflatten(0, (2, -1, block)).transpose(0, 1).flatten(0, 2)


def deinterleave(gate_up: torch.Tensor, block: int) -> torch.Tensor:
    return gate_up.unflatten(0, (-1, 2, block)).transpose(0, 1).flatten(0, 2)


class Kernel(nn.Module):
    """`kernel(rows, sizes)` applies expert i to the next `sizes[i]` rows."""

    alignment = 1  # each size must be a multiple of this
    interleaving = 0  # the block in which it keeps gate and up in turn, if it does

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of one expert's gate_up, [2 * inner, hidden], and down, [hidden, inner]."""
        raise NotImplementedError

    @torch.no_grad()
    def put(self, expert: int, gate_up: torch.Tensor, down: torch.Tensor) -> None:
        """From transformers' layout."""
        values = (interleave(gate_up, self.interleaving) if self.interleaving else gate_up, down)
        for place, value in zip(self.stored(expert), values, strict=True):
            place.copy_(value)

    def get(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """To transformers' layout."""
        gate_up, down = (tensor.detach() for tensor in self.stored(expert, gradients=gradients))
        return deinterleave(gate_up, self.interleaving) if self.interleaving else gate_up, down


def value_of(parameter: torch.Tensor, gradients: bool) -> torch.Tensor:
    return parameter if not gradients else torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class Loop(Kernel):
    """Two small products for each expert. Each has weights of its own: indexing one stacked tensor is far slower."""

    def __init__(self, experts: int, hidden: int, inner: int, linear: Linear, alignment: int = 1) -> None:
        super().__init__()
        self.gate_up = nn.ModuleList(linear(hidden, 2 * inner) for _ in range(experts))
        self.down = nn.ModuleList(linear(inner, hidden) for _ in range(experts))
        self.alignment = alignment

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        gate_up, down = (
            value_of(layers[expert].get_parameter("weight"), gradients) for layers in (self.gate_up, self.down)
        )
        return gate_up, down

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        parts = zip(rows.split(sizes), self.gate_up, self.down, strict=True)
        return torch.cat([down(swiglu(gate_up(part))) for part, gate_up, down in parts if len(part)])


class Grouped(Kernel):
    """Two grouped products for all the experts together."""

    def __init__(self, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        # Inputs first, because the grouped product gives its gradient in that order, and another would be copied.
        self.gate_up = nn.Parameter(torch.empty(experts, hidden, 2 * inner, dtype=dtype, device=device))
        self.down = nn.Parameter(torch.empty(experts, inner, hidden, dtype=dtype, device=device))

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        return value_of(self.gate_up, gradients)[expert].T, value_of(self.down, gradients)[expert].T

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32).to(rows.device, non_blocking=True)
        return F.grouped_mm(swiglu(F.grouped_mm(rows, self.gate_up, offs=ends)), self.down, offs=ends)
