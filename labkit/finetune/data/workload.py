"""Count the tokens that a run computes on, padding included, for the planner's estimate of a job."""

from __future__ import annotations

import math
import random
import statistics
from dataclasses import dataclass
from typing import Any

from labkit.finetune.data import batches, encoding
from labkit.finetune.data.conversations import Data

GPU_PADDING = 128  # on a GPU, TRL pads each batch to a multiple of this
CHARACTERS_IN_A_TOKEN = 4  # a rule of thumb for English, for when there is no tokenizer
TOKENS_IN_A_TURN = 5  # and for what a chat template adds to each message


@dataclass(frozen=True)
class Workload:
    rows: int
    mean_tokens: float  # in a row, without padding
    mean_length: int  # of a row, once it is padded to the longest of its batch


def of_lengths(lengths: list[int], batch: int, seq_len: int) -> Workload:
    """Return the mean length of these rows, before and after they are shuffled into padded batches."""
    shuffled = random.Random(0).sample(lengths, len(lengths))
    longest = [max(shuffled[start : start + batch]) for start in range(0, len(shuffled), batch)]
    padded = [min(seq_len, math.ceil(length / GPU_PADDING) * GPU_PADDING) for length in longest]
    return Workload(len(lengths), statistics.fmean(lengths), round(statistics.fmean(padded)))


def row_lengths(data: Data, tokenizer: Any | None, seq_len: int, *, packing: bool) -> list[int]:
    """Return the length of each row that would train. Without a tokenizer, it is estimated from the characters."""
    if tokenizer is None:
        lengths = [min(seq_len, _guess(data[index])) for index in range(len(data))]
    else:
        examples = encoding.Encoder(tokenizer).encode_each(data)
        lengths = [len(tokens.ids) for tokens in encoding.cut(examples, seq_len, encoding.Counts())]
    if packing and lengths:
        return [sum(lengths[member] for member in members) for members in batches.pack(lengths, seq_len)]
    return lengths


def _guess(example: Any) -> int:
    turns = 0 if isinstance(example, str) else len(example["messages"])
    return math.ceil(_characters(example) / CHARACTERS_IN_A_TOKEN) + TOKENS_IN_A_TURN * turns


def _characters(part: Any) -> int:
    if isinstance(part, dict):
        return sum(_characters(value) for key, value in part.items() if key != "role")
    if isinstance(part, list):
        return sum(map(_characters, part))
    return len(part) if isinstance(part, str) else 0
