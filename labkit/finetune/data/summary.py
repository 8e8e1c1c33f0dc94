"""Describe what a model would learn from a data set, and what it would miss, for `labkit data` and for each run."""

from __future__ import annotations

import itertools
import statistics
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data import batches, encoding
from labkit.finetune.data.conversations import Data
from labkit.finetune.data.encoding import Counts, Encoder

NAMED_FIELDS = 50  # the others are only counted


def facts(data: Data, counts: Counts) -> dict[str, Any]:
    """Return the report's figures for data that has been tokenized."""
    if not counts.lengths:
        raise data.refuse_as_empty()
    lengths = counts.lengths
    return {
        "source": data.source,
        "format": data.format,
        "rows": len(lengths),
        "sha256": data.sha256,
        "lengths": {"min": min(lengths), "median": statistics.median(lengths), "max": max(lengths)},
        "truncated": counts.truncated,
        "nothing_to_learn": counts.dropped,
        "tokens": counts.tokens,
        "loss_tokens": counts.loss_tokens,
        "duplicates": len(data.keys) - len(set(data.keys)),
        "skipped": data.skipped,
        "bad_rows": data.bad_rows,
        "unused": dict(data.unused.most_common()),
    }


def require_within_context(data: Data, counts: Counts, seq_len: int, context: int | None) -> None:
    """Refuse rows longer than the model's context. It would fail there, or use positions that it never learned."""
    longest = min(seq_len, max(counts.lengths, default=0))
    if context and longest > context:
        raise UserError(
            f"The longest row of {data.source} has {longest:,} tokens, and the model has only {context:,} positions: "
            f"pass --max-length {context} or less."
        )


def omissions_in_words(found: dict[str, Any]) -> list[str]:
    """Return sentences about the rows and fields that training leaves out. `found` is the result of `facts`."""
    lines = []
    if found["skipped"]:
        lines.append(f"Skipped {_rows(found['skipped'], 'bad row')}. The first is at {found['bad_rows'][0]}")
    if found["unused"]:
        names = [f"{name[:100]} in {_rows(rows)}" for name, rows in found["unused"].items()]
        others = f"; and {len(names) - NAMED_FIELDS} more" if len(names) > NAMED_FIELDS else ""
        lines.append(f"Not used: {'; '.join(names[:NAMED_FIELDS])}{others}.")
    return [printable(line) for line in lines]


def _rows(count: int, noun: str = "row") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a data file cannot control the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def summarise(
    data: Data, tokenizer: Any, *, seq_len: int, global_batch: int, packing: bool, example: int, context: int | None
) -> dict[str, Any]:
    """Return the facts, the steps in an epoch, and the tokens of good row number `example`, counted from 1."""
    encoder = Encoder(tokenizer)
    counts = Counts()
    shown = None
    kept_lengths = []
    for number, tokens in enumerate(encoder.encode_each(data), 1):
        if number == example:
            shown = tokens
        kept_lengths += [len(kept.ids) for kept in encoding.cut(iter([tokens]), seq_len, counts)]
    found = facts(data, counts)
    require_within_context(data, counts, seq_len, context)
    if shown is None:
        raise UserError(f"--example is {example}, and there are {found['rows']} rows.")

    rows = len(batches.pack(kept_lengths, seq_len)) if packing and kept_lengths else len(kept_lengths)
    ids = shown.ids[:seq_len].tolist()
    carries_loss = [False, *shown.loss[1:seq_len].tolist()]
    spans = []
    for loss, run in itertools.groupby(zip(ids, carries_loss, strict=True), key=lambda pair: pair[1]):
        spans.append({"text": tokenizer.decode([token for token, _ in run]), "loss": loss})
    return found | {
        "training_rows": rows,
        "global_batch": global_batch,
        "steps_per_epoch": batches.steps_in(1, rows, global_batch) if rows else 0,
        "notes": encoder.notes(),
        "example": {"input_ids": ids, "loss": carries_loss, "spans": spans},
    }
