"""A run's data. The first rank of each node reads and tokenizes it, and the others map the result."""

from __future__ import annotations

import hashlib
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data import builtin, conversations, encoding, store, summary
from labkit.finetune.data.conversations import Data
from labkit.finetune.models import loading
from labkit.finetune.training import folders, format_v1
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.conventions import Conventions
from labkit.ranks import launcher
from labkit.ranks.api import all_gather_object

Sets = dict[str, Data]  # train; and eval, if the run is validated


def read(config: RunConfig, conventions: Conventions) -> Sets:
    options: dict[str, Any] = {
        "columns": config.columns,
        "ignore_fields": config.ignore_fields,
        "skip_bad_rows": config.skip_bad_rows,
        "encoding": config.encoding,
        "as_in_format_1": conventions.masks == "v1",
        "seq_len": config.seq_len,
    }
    train = conversations.load(config.dataset, max_examples=config.max_examples, split=config.split, **options)
    if config.eval_fraction:
        held_out = train.hold_out(config.eval_fraction, config.seed, splits_duplicates=conventions.splits_duplicates)
        return {"train": train, "eval": held_out}
    if config.eval_dataset is None:
        return {"train": train}
    if conversations.is_builtin(config.eval_dataset):
        return {"train": train, "eval": conversations.of_conversations(builtin.held_out_examples(builtin.HELD_OUT))}
    return {"train": train, "eval": conversations.load(config.eval_dataset, split=config.eval_split, **options)}


@dataclass
class Tokenized:
    rows: store.Rows
    facts: dict[str, Any]  # for the report
    exact_sha256: str  # of the examples, to the last space


def tokenize(
    sets: Sets, config: RunConfig, encoder: encoding.Encoder, folder: Path, masks: str
) -> dict[str, Tokenized]:
    """Every rank must call this. `sets` is empty on all but the first of each node, and is emptied there."""
    rank = launcher.rank()
    first_of_node = rank - launcher.local_rank()
    key, names = all_gather_object((uuid.uuid4().hex, list(sets)))[first_of_node]
    paths = {name: folder / f"{folders.TOKENS}{key}-{name}.arrow" for name in names}
    ready = folder / f"{folders.TOKENS}{key}-ready"
    try:
        found = {}
        if sets:
            folder.mkdir(parents=True, exist_ok=True)  # another node may not share the first one's disk
            found = _write_all(sets, config, encoder, paths, masks)
            sets.clear()
            ready.touch()
        while not ready.exists():  # a collective would time out on a large file
            time.sleep(0.02)
        rows = {name: store.Rows(path) for name, path in paths.items()}
        by_node = [found for found in all_gather_object(found) if found]
    finally:
        if rank == first_of_node:  # a mapped file needs no name, and without one it cannot outlive the run
            for path in [*paths.values(), ready]:
                path.unlink(missing_ok=True)
    if any(found != by_node[0] for found in by_node):
        raise UserError("The nodes have read different data: give each the same files.")
    return {name: Tokenized(rows[name], *by_node[0][name]) for name in names}


def _write_all(
    sets: Sets, config: RunConfig, encoder: encoding.Encoder, paths: dict[str, Path], masks: str
) -> dict[str, Any]:
    tokenizer = encoder.tokenizer
    found = {}
    for name, data in sets.items():
        if masks == "v1":
            examples = format_v1.encode_chats(data, tokenizer, encoder.encode)
        else:
            examples = encoder.encode_each(data)
        counts = encoding.Counts()
        store.write(paths[name], encoding.cut(examples, config.seq_len, counts), len(tokenizer))
        facts = summary.facts(data, counts) | {"masks": masks}
        summary.require_within_context(data, counts, config.seq_len, loading.context_of(config.model))
        if counts.tokens == 0:
            which = "example" if name == "train" else "validation example"
            raise UserError(f"At --max-length {config.seq_len} every {which} is cut off before its answer.")

        role = "Training" if name == "train" else "Validation"
        lines = [f"{role} data: {facts['rows']:,} rows of {conversations.describe(data.source)}."]
        lines += summary.losses_in_words(facts)
        if counts.truncated and data.source != builtin.LONG:  # which is made to be cut
            lines.append(
                f"{counts.truncated} examples were cut short; {counts.dropped} of them had nothing left to learn."
            )
        if name == "eval" and (leaked := _also_in(sets["train"], data)):
            lines.append(
                f"{leaked} of the {len(data)} validation rows are also in the training set, "
                "so the validation loss will be too low."
            )
        launcher.print_on_main(summary.printable("\n  ".join(lines)))

        exact = hashlib.sha256()
        for record in data.records:
            exact.update(record)
        found[name] = (facts, exact.hexdigest())
    for note in encoder.notes(only_unusual=True):
        launcher.print_on_main(summary.printable(note))
    return found


def _also_in(train: Data, held_out: Data) -> int:
    trained_on = set(train.keys)
    return sum(key in trained_on for key in held_out.keys)
