"""Compute the validation loss as the mean over all tokens that carry loss, so that no batch size changes it."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from labkit.finetune.data.encoding import IGNORED, Row
from labkit.finetune.data.store import Rows
from labkit.layout import Layout
from labkit.ranks import launcher


@torch.no_grad()
def mean_loss(rows: Rows, batch: int, layout: Layout, summed_loss: Callable[[list[Row]], torch.Tensor]) -> float:
    """Return the validation loss. Every rank must call this.

    `summed_loss` gives the cross-entropy of some rows, summed over their tokens.
    """
    by_length = sorted(range(len(rows)), key=lambda index: -rows.lengths[index])  # which keeps the padding short
    mine = by_length[launcher.rank() // layout.tp_size :: layout.dp_size]  # a TP group shares its rows
    # A sharded model's forward pass is a collective, so a rank that has run out of rows must still take part.
    passes = math.ceil(math.ceil(len(rows) / layout.dp_size) / batch)
    sums = []
    for number in range(passes):
        some = [rows[index] for index in mine[number * batch : (number + 1) * batch]]
        loss = summed_loss(some or [rows[by_length[-1]]])
        tokens = sum(label != IGNORED for row in some for label in row["labels"][1:])
        sums.append(torch.tensor([loss.item() if some else 0, tokens], dtype=torch.float64, device=loss.device))
    total = torch.stack(sums).sum(dim=0)  # [2]: the summed loss, and the tokens
    if dist.is_initialized():
        dist.all_reduce(total)  # a TP group counts both numbers several times, which leaves their ratio as it is
    return (total[0] / total[1]).item()
