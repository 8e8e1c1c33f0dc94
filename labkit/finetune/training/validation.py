"""The validation loss: the mean over all tokens that carry loss, which is the same however the rows are dealt out."""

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
    """Every rank must call this. `summed_loss` gives the cross-entropy of some rows, summed over their tokens."""
    by_length = sorted(range(len(rows)), key=lambda index: -rows.lengths[index])  # like lengths need little padding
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
        dist.all_reduce(total)  # which counts both of them once for each rank of a TP group
    return (total[0] / total[1]).item()
