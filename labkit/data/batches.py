"""Which rows each step takes. It depends on the seed and the global batch, and never on the number of ranks."""

from __future__ import annotations

import math
import random

from labkit.data.encoding import Row


def pack(rows: list[Row], seq_len: int) -> list[Row]:
    """Fill rows of `seq_len` with uncut examples, by TRL's best fit decreasing. `seq_lengths` says where they meet."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    all_at_once = {"batch_size": None}  # by default, TRL packs each 1,000 rows on their own
    return pack_dataset(datasets.Dataset.from_list(rows), seq_len, "bfd", map_kwargs=all_at_once).to_list()


def order(rows: int, global_batch: int, steps: int | None, seed: int) -> list[int]:
    """Row numbers for full steps, one pass by default. The data cycles, in a new order each time."""
    steps = steps or math.ceil(rows / global_batch)
    wanted = steps * global_batch
    rng = random.Random(seed)
    indices: list[int] = []
    while len(indices) < wanted:
        indices += rng.sample(range(rows), rows)
    return indices[:wanted]
