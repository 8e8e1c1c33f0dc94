"""Keep tokenized examples in an Arrow file. The file is memory-mapped, so all the ranks of a node share one copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labkit.finetune.data.encoding import Row, Tokens

EXAMPLES_IN_A_BATCH = 1000


def write(path: Path, examples: Iterator[Tokens], vocabulary: int) -> None:
    """Write the examples to a file. A token takes 2 or 4 bytes, and one more bit says whether it carries loss."""
    id_type = np.uint16 if vocabulary <= 2**16 else np.int32
    schema = pa.schema({"ids": pa.list_(pa.from_numpy_dtype(id_type)), "loss": pa.list_(pa.bool_())})
    with path.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        while batch := list(itertools.islice(examples, EXAMPLES_IN_A_BATCH)):
            offsets = np.cumsum([0, *(len(tokens.ids) for tokens in batch)], dtype=np.int32)
            ids = np.concatenate([tokens.ids for tokens in batch]).astype(id_type)
            loss = np.concatenate([tokens.loss for tokens in batch])
            columns = [pa.ListArray.from_arrays(offsets, ids), pa.ListArray.from_arrays(offsets, loss)]
            writer.write_batch(pa.record_batch(columns, schema=schema))


class Rows:
    """The rows of a file that `write` has made. Each example is one row, unless `packs` says which share a row."""

    def __init__(self, path: Path) -> None:
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self.lengths: list[int] = pc.list_value_length(self.table["ids"]).to_pylist()  # of each example
        self.packs: list[list[int]] | None = None

    def __len__(self) -> int:
        return len(self.lengths if self.packs is None else self.packs)

    def __getitem__(self, index: int) -> Row:
        if self.packs is None:
            return self._join([index])
        members = self.packs[index]
        return self._join(members) | {"seq_lengths": [self.lengths[member] for member in members]}

    def _join(self, examples: list[int]) -> Row:
        return Tokens(self._values("ids", examples), self._values("loss", examples)).as_row()

    def _values(self, column: str, examples: list[int]) -> np.ndarray:
        parts = [self.table[column][example].values.to_numpy(zero_copy_only=False) for example in examples]
        return np.concatenate(parts)

    @property
    def row_lengths(self) -> list[int]:
        if self.packs is None:
            return self.lengths
        return [sum(self.lengths[member] for member in members) for members in self.packs]

    @functools.cached_property
    def tokens_used(self) -> set[int]:
        return set(pc.unique(pc.list_flatten(self.table["ids"])).to_pylist())

    @property
    def longest(self) -> int:
        return max(self.row_lengths)
