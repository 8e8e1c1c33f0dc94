"""Every call that labkit makes to Transformer Engine. A test checks each against the pinned release's source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import nn
from transformer_engine.common import recipe

from labkit.finetune.parallel.kernels import FUSED_INTERLEAVING, Kernel, LinearMaker, swiglu, weight_or_grad


def linear_maker(dtype: torch.dtype, device: torch.device) -> LinearMaker:
    return lambda inputs, outputs: te.Linear(inputs, outputs, bias=False, params_dtype=dtype, device=device)


def autocast(precision: str) -> Any:
    """Return the context for FP8 or MXFP8. Both recipes scale by the current values, so ranks share no history."""
    chosen = recipe.MXFP8BlockScaling() if precision == "mxfp8" else recipe.Float8CurrentScaling()
    return te.autocast(enabled=precision in ("fp8", "mxfp8"), recipe=chosen)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function with activation checkpointing. PyTorch's own would recompute outside the FP8 context."""
    return te.checkpoint(function, *args, use_reentrant=False)


class _Stacked(Kernel):
    """Transformer Engine's grouped layers name their matrices weight0, weight1 and so on."""

    gate_up: nn.Module
    down: nn.Module

    def stored(self, expert: int, *, gradients: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        gate_up = getattr(self.gate_up, f"weight{expert}")
        down = getattr(self.down, f"weight{expert}")
        return weight_or_grad(gate_up, gradients), weight_or_grad(down, gradients)


class GroupedKernel(_Stacked):
    def __init__(
        self, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device, alignment: int
    ) -> None:
        super().__init__()
        self.gate_up = te.GroupedLinear(experts, hidden, 2 * inner, bias=False, params_dtype=dtype, device=device)
        self.down = te.GroupedLinear(experts, inner, hidden, bias=False, params_dtype=dtype, device=device)
        self.alignment = alignment

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        splits = torch.tensor(sizes)
        return self.down(swiglu(self.gate_up(rows, splits)), splits)


class FusedKernel(_Stacked):
    """Three operations that Transformer Engine fuses into one kernel, given this alignment and interleaving."""

    alignment = 256
    interleaving = FUSED_INTERLEAVING

    def __init__(self, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.gate_up = te.ops.GroupedLinear(
            experts, hidden, 2 * inner, bias=False, dtype=dtype, device=device, split_alignment=self.alignment
        )
        self.down = te.ops.GroupedLinear(
            experts, inner, hidden, bias=False, dtype=dtype, device=device, split_alignment=self.alignment
        )
        self.mlp = te.ops.Sequential(
            self.gate_up, te.ops.ScaledSwiGLU(glu_interleave_size=self.interleaving), self.down
        )

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        splits = torch.tensor(sizes).to(rows.device, non_blocking=True)
        scales = rows.new_ones(len(rows))  # the router's weights are applied later, on each token's own rank
        return self.mlp(rows, splits, scales, splits)
