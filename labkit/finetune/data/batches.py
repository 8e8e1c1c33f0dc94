"""Choose the rows of each step. The choice depends on the seed and the global batch, not on the number of ranks."""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict


def pack(lengths: list[int], seq_len: int) -> list[list[int]]:
    """Return the examples that share each row of `seq_len` tokens, by TRL's best fit decreasing. None is cut."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    # TRL copies what it packs several times, so it gets lists of nulls, which have a length and take no memory.
    datasets.disable_progress_bars()
    offsets = pa.array(itertools.accumulate(lengths, initial=0), pa.int64())
    stand_ins = pa.LargeListArray.from_arrays(offsets, pa.nulls(sum(lengths)))
    all_at_once = {"batch_size": None}  # by default, TRL packs each 1,000 rows on their own
    packed = pack_dataset(datasets.Dataset(pa.table({"tokens": stand_ins})), seq_len, "bfd", map_kwargs=all_at_once)

    of_length = defaultdict(list)
    for index in reversed(range(len(lengths))):
        of_length[lengths[index]].append(index)
    return [[of_length[length].pop() for length in row] for row in packed.data["seq_lengths"].to_pylist()]


def steps_in(epochs: float, rows: int, global_batch: int) -> int:
    """Return the number of steps in these epochs. As in transformers, an epoch is a whole number of steps."""
    return max(1, math.ceil(round(epochs * math.ceil(rows / global_batch), 9)))


def order(rows: int, global_batch: int, steps: int, seed: int) -> list[int]:
    """Return the row numbers for all the steps. Each pass over the data takes the rows in a new order."""
    wanted = steps * global_batch
    rng = random.Random(seed)
    indices: list[int] = []
    while len(indices) < wanted:
        indices += rng.sample(range(rows), rows)
    return indices[:wanted]
