"""Send each token to its experts' ranks and back: one sort, and one wait for the device."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit.training.experts.kernels import Kernel
from labkit.training.experts.mesh import Mesh


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sending: list[int], receiving: list[int], group: Any) -> torch.Tensor:
        ctx.back = (receiving, sending, group)
        arrived = rows.new_empty(sum(receiving), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receiving, sending, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.back), None, None, None


def layout(counts: list[list[int]], alignment: int) -> tuple[list[int], list[int]]:
    """Rows arrive by sender and then by expert, and kernels want them by expert, each expert's padded to `alignment`.

    From `counts[sender][expert]`: how far each run of rows must move, in order of arrival; and each expert's size.
    """
    sizes = [-(-sum(column) // alignment) * alignment for column in zip(*counts, strict=True)]
    free, shifts, arrived = [0, *itertools.accumulate(sizes)], [], 0
    for row in counts:
        for expert, count in enumerate(row):
            shifts.append(free[expert] - arrived)
            free[expert] += count
            arrived += count
    return shifts, sizes


class ParallelExperts(nn.Module):
    """Takes the place of transformers' fused experts, behind the model's own router."""

    def __init__(self, kernel: Kernel, experts: int, mesh: Mesh) -> None:
        super().__init__()
        self.kernel, self.experts, self.mesh = kernel, experts, mesh

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x: [tokens, hidden]; chosen, weights: [tokens, k]"""
        ep_size, group, flat = self.mesh.ep_size, self.mesh.ep_group, chosen.flatten()
        order = flat.argsort(stable=True)
        tokens = order // chosen.shape[1]
        rows = x.index_select(0, tokens)
        outgoing = incoming = flat.new_zeros(self.experts).scatter_add_(
            0, flat, torch.ones_like(flat)
        )  # bincount would wait
        if ep_size > 1:
            dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=group)
        sent, received = torch.stack([outgoing, incoming]).view(2, ep_size, -1).tolist()  # the one wait
        sending, receiving = [sum(row) for row in sent], [sum(row) for row in received]
        if ep_size > 1:
            rows = _AllToAll.apply(rows, sending, receiving, group)
        rows = self._compute(rows, incoming, received)
        if ep_size > 1:
            rows = _AllToAll.apply(rows, receiving, sending, group)
        weighted = rows * weights.flatten().index_select(0, order)[:, None]
        return weighted.new_zeros(x.shape).index_add_(0, tokens, weighted).to(x.dtype)

    def _compute(self, rows: torch.Tensor, incoming: torch.Tensor, counts: list[list[int]]) -> torch.Tensor:
        if not len(rows):
            return rows  # not a fresh tensor: backward must still reach this rank's all-to-all
        shifts, sizes = layout(counts, self.kernel.alignment)
        if not any(shifts) and sum(sizes) == len(rows):
            return self.kernel(rows, sizes)
        moves = (
            torch.tensor(shifts).to(rows.device, non_blocking=True).repeat_interleave(incoming, output_size=len(rows))
        )
        places = moves + torch.arange(len(rows), device=rows.device)
        laid_out = rows.new_zeros(sum(sizes), rows.shape[1]).index_add_(0, places, rows)
        return self.kernel(laid_out, sizes).index_select(0, places)
