"""Tokenized examples in an Arrow file. It is mapped and not read, so all the ranks of a node share one copy."""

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
    """A token takes 2 or 4 bytes, and whether it carries loss takes a bit."""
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
    """Each example is a row, until `packs` says which examples share one."""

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
        ids, loss = (
            np.concatenate([self.table[column][example].values.to_numpy(zero_copy_only=False) for example in examples])
            for column in ("ids", "loss")
        )
        return Tokens(ids, loss).as_row()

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
