"""Ways to run one rank's experts on rows that are sorted by expert."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

LinearMaker = Callable[[int, int], nn.Module]  # (inputs, outputs) -> a layer with a `weight` and no bias
FUSED_INTERLEAVING = 32  # Transformer Engine's fused MLP keeps this many rows of gate and of up in turn


def swiglu(joined: torch.Tensor) -> torch.Tensor:
    """Apply SwiGLU to the joined outputs of gate and up: [rows, 2 * inner] -> [rows, inner]."""
    gate, up = joined.chunk(2, dim=-1)
    return F.silu(gate) * up


def interleave(gate_up: torch.Tensor, block: int) -> torch.Tensor:
    """Reorder a matrix that has all of gate's rows and then all of up's, so that it has `block` of each in turn."""
    return gate_up.unflatten(0, (2, -1, block)).transpose(0, 1).flatten(0, 2)


def deinterleave(gate_up: torch.Tensor, block: int) -> torch.Tensor:
    """Undo `interleave`."""
    return gate_up.unflatten(0, (-1, 2, block)).transpose(0, 1).flatten(0, 2)


class Kernel(nn.Module):
    """`kernel(rows, sizes)` applies expert i to the next `sizes[i]` rows: [rows, hidden] -> [rows, hidden]."""

    alignment = 1  # each size must be a multiple of this
    interleaving = 0  # if not 0, the kernel stores this many rows of gate and of up in turn

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Return views of one expert's gate_up, [2 * inner, hidden], and down, [hidden, inner]."""
        raise NotImplementedError

    @torch.no_grad()
    def put(self, expert: int, gate_up: torch.Tensor, down: torch.Tensor) -> None:
        """Set one expert's weights from tensors in transformers' layout."""
        if self.interleaving:
            gate_up = interleave(gate_up, self.interleaving)
        stored_gate_up, stored_down = self.stored(expert)
        stored_gate_up.copy_(gate_up)
        stored_down.copy_(down)

    def get(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one expert's weights, or their gradients, in transformers' layout."""
        gate_up, down = self.stored(expert, gradients=gradients)
        if self.interleaving:
            gate_up = deinterleave(gate_up, self.interleaving)
        return gate_up.detach(), down.detach()


def weight_or_grad(parameter: torch.Tensor, gradients: bool) -> torch.Tensor:
    if not gradients:
        return parameter
    if parameter.grad is None:  # its expert got no tokens
        return torch.zeros_like(parameter)
    return parameter.grad


class LoopKernel(Kernel):
    """Runs two small products for each expert. Each has its own weights, since indexing a stacked tensor is slow."""

    def __init__(self, experts: int, hidden: int, inner: int, linear: LinearMaker, alignment: int = 1) -> None:
        super().__init__()
        self.gate_up = nn.ModuleList(linear(hidden, 2 * inner) for _ in range(experts))
        self.down = nn.ModuleList(linear(inner, hidden) for _ in range(experts))
        self.alignment = alignment

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        gate_up = self.gate_up[expert].get_parameter("weight")
        down = self.down[expert].get_parameter("weight")
        return weight_or_grad(gate_up, gradients), weight_or_grad(down, gradients)

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        outputs = []
        for its_rows, gate_up, down in zip(rows.split(sizes), self.gate_up, self.down, strict=True):
            if len(its_rows):
                outputs.append(down(swiglu(gate_up(its_rows))))
        return torch.cat(outputs)


class GroupedKernel(Kernel):
    """Runs two grouped products, each for all the experts together."""

    def __init__(self, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        # Each matrix is [inputs, outputs], the order in which `grouped_mm` gives its gradient. Another order needs a copy.
        self.gate_up = nn.Parameter(torch.empty(experts, hidden, 2 * inner, dtype=dtype, device=device))
        self.down = nn.Parameter(torch.empty(experts, inner, hidden, dtype=dtype, device=device))

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        return weight_or_grad(self.gate_up, gradients)[expert].T, weight_or_grad(self.down, gradients)[expert].T

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32).to(rows.device, non_blocking=True)
        gate_up = self.gate_up.to(rows.dtype)  # autocast does not know grouped_mm
        down = self.down.to(rows.dtype)
        gate_and_up = F.grouped_mm(rows, guard_empty_groups(gate_up, ends), offs=ends)  # [rows, 2 * inner]
        return F.grouped_mm(swiglu(gate_and_up), guard_empty_groups(down, ends), offs=ends)


def guard_empty_groups(weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Return the same weights, [experts, inputs, outputs], but with a zero gradient for each expert that gets no rows.

    On Blackwell cards, `grouped_mm` leaves that part of the gradient as it found the memory (pytorch#172439).
    """
    if not (weights.requires_grad and torch.is_grad_enabled()):
        return weights
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0  # [experts]
    guarded = weights.view_as(weights)  # a hook on this view lasts for one pass
    guarded.register_hook(lambda gradient: gradient.masked_fill_(is_empty[:, None, None], 0))
    return guarded


@functools.cache
def guard_transformers_experts() -> None:
    """Give transformers' own experts the same guard. Private API: they call `grouped_mm` through one function."""
    from transformers.integrations import moe

    multiply = moe._grouped_mm
    moe._grouped_mm = lambda rows, weights, offs: multiply(rows, guard_empty_groups(weights, offs), offs)
