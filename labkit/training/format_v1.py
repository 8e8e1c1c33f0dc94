"""What it takes to resume a checkpoint of format 1 on its own curve.

Format 1 differs from format 2 in two ways: how examples were packed, and how the expert loop stored its state.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from labkit.data.encoding import Row


def packer_of(seal: dict[str, Any]) -> str:
    """A run keeps the packer that it began with, so the later checkpoints of such a run name this one too."""
    return seal.get("packer", "v1")


def pack(rows: list[Row], seq_len: int) -> list[Row]:
    """Best fit decreasing, as TRL's. Of two equally full rows, TRL fills the earlier and this the later."""
    packed: list[Row] = []
    by_room: dict[int, list[Row]] = {}  # the packed rows that have this many tokens free
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        size = len(row["input_ids"])
        room = min((free for free in by_room if free >= size), default=None)
        if room is None:
            packed.append({"input_ids": [], "labels": [], "seq_lengths": []})
            target, room = packed[-1], seq_len
        else:
            target = by_room[room].pop()
            if not by_room[room]:
                del by_room[room]
        target["input_ids"] += row["input_ids"]
        target["labels"] += row["labels"]
        target["seq_lengths"].append(size)
        by_room.setdefault(room - size, []).append(target)
    return packed


def load_expert_checkpoint(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, ep_rank: int
) -> list[dict[str, float]]:
    """Each rank of the first EP group saved all that it held, in one file. Returns the record of the steps so far."""
    saved = torch.load(path / f"ep-rank-{ep_rank}.pt", map_location="cpu", weights_only=True, mmap=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["history"]
