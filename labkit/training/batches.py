"""Which rows each step takes. It depends on the seed and the global batch, and never on the number of ranks."""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Callable
from typing import Any

from labkit.errors import UserError
from labkit.training import encoding
from labkit.training.conversations import Data


def prepare(data: Data, tokenizer: Any, options: argparse.Namespace, say: Callable[[str], None]) -> encoding.Encoded:
    encoded = encoding.encode_all(data.examples, tokenizer, options.max_length)
    if not encoded.rows:
        raise UserError(f"At --max-length {options.max_length} every example is cut off before its answer.")
    if encoded.truncated:
        say(f"{encoded.truncated} examples were cut short; {encoded.dropped} of them had nothing left to learn.")
    if options.packing:
        encoded.rows = pack(encoded.rows, options.max_length)
    return encoded


def pack(rows: list[dict[str, list[int]]], length: int) -> list[dict[str, list[int]]]:
    """Longest first, each into the fullest row that has room. `seq_lengths` says where the examples meet."""
    packed: list[dict[str, list[int]]] = []
    with_room: dict[int, list[dict[str, list[int]]]] = {}
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        size = len(row["input_ids"])
        room = min((free for free in with_room if free >= size), default=None)
        if room is None:
            packed.append({"input_ids": [], "labels": [], "seq_lengths": []})
            target, room = packed[-1], length
        else:
            target = with_room[room].pop()
            if not with_room[room]:
                del with_room[room]
        for name in ("input_ids", "labels"):
            target[name] += row[name]
        target["seq_lengths"].append(size)
        with_room.setdefault(room - size, []).append(target)
    return packed


def order(rows: int, global_batch: int, steps: int | None, seed: int) -> list[int]:
    """Row numbers for whole steps, one pass by default. The data cycles, in a new order each time."""
    wanted, rng = (steps or math.ceil(rows / global_batch)) * global_batch, random.Random(seed)
    indices: list[int] = []
    while len(indices) < wanted:
        indices += rng.sample(range(rows), rows)
    return indices[:wanted]
