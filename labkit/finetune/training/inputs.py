"""Read and tokenize a run's data. The first rank of each node does the work, and the other ranks map its result."""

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
from labkit.finetune.training import folders
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.preparation import Preparation
from labkit.ranks import launcher
from labkit.ranks.api import all_gather_object

Sets = dict[str, Data]  # under "train", and under "eval" if the run has validation rows


def read_training_set(config: RunConfig, preparation: Preparation) -> Data:
    options = config.reading_options()
    return conversations.load(
        config.dataset, split=config.split, max_examples=config.max_examples, reader=preparation.reader, **options
    )


def read(config: RunConfig, preparation: Preparation) -> Sets:
    train = read_training_set(config, preparation)
    if config.eval_fraction:
        held_out = train.hold_out(config.eval_fraction, config.seed, preparation.split_keys(train))
    elif config.eval_dataset is None:
        return {"train": train}
    elif conversations.is_builtin(config.eval_dataset):
        held_out = conversations.of_conversations(builtin.held_out_examples(builtin.HELD_OUT))
    else:
        options = config.reading_options()
        held_out = conversations.load(
            config.eval_dataset, split=config.eval_split, reader=preparation.reader, **options
        )
    return {"train": train, "eval": held_out}


@dataclass
class Tokenized:
    rows: store.Rows
    facts: dict[str, Any]  # for the report
    exact_sha256: str  # unlike the report's hash, this one also changes with white space


def tokenize(sets: Sets, config: RunConfig, encoder: encoding.Encoder, folder: Path) -> dict[str, Tokenized]:
    """Return the tokens of each set. Every rank must call this.

    Only the first rank of each node passes any `sets`. They are emptied here, to free their memory.
    """
    rank = launcher.rank()
    first_of_node = rank - launcher.local_rank()
    key, names = all_gather_object((uuid.uuid4().hex, list(sets)))[first_of_node]
    paths = {name: folder / f"{folders.TOKENS}{key}-{name}.arrow" for name in names}
    ready = folder / f"{folders.TOKENS}{key}-ready"
    try:
        found = {}
        if sets:
            folder.mkdir(parents=True, exist_ok=True)  # another node may not share the first one's disk
            found = _write_all(sets, config, encoder, paths)
            sets.clear()
            ready.touch()
        while not ready.exists():  # a collective would time out on a large file
            time.sleep(0.02)
        rows = {name: store.Rows(path) for name, path in paths.items()}
        by_node = [of_one_rank for of_one_rank in all_gather_object(found) if of_one_rank]
    finally:
        if rank == first_of_node:  # a mapped file stays readable once deleted, and then cannot outlive the run
            for path in [*paths.values(), ready]:
                path.unlink(missing_ok=True)
    if any(of_one_node != by_node[0] for of_one_node in by_node):
        raise UserError("The nodes have read different data: give each node the same files.")
    return {name: Tokenized(rows[name], *by_node[0][name]) for name in names}


def _write_all(sets: Sets, config: RunConfig, encoder: encoding.Encoder, paths: dict[str, Path]) -> dict[str, Any]:
    """Tokenize each set into its file. Return each set's facts and its exact hash."""
    found = {}
    for name, data in sets.items():
        counts = encoding.Counts()
        examples = encoding.cut(encoder.encode_each(data), config.seq_len, counts)
        store.write(paths[name], examples, len(encoder.tokenizer))
        facts = summary.facts(data, counts)
        summary.require_within_context(data, counts, config.seq_len, loading.context_of(config.model))
        if counts.tokens == 0:
            which = "example" if name == "train" else "validation example"
            raise UserError(f"At --max-length {config.seq_len} every {which} is cut off before its answer.")
        launcher.print_on_main(summary.printable(_describe(name, sets, facts)))

        exact = hashlib.sha256()
        for record in data.records:
            exact.update(record)
        found[name] = (facts, exact.hexdigest())
    for note in encoder.notes(only_unusual=True):
        launcher.print_on_main(summary.printable(note))
    return found


def _describe(name: str, sets: Sets, facts: dict[str, Any]) -> str:
    """Return the lines with which a run introduces one of its sets."""
    data = sets[name]
    role = "Training" if name == "train" else "Validation"
    lines = [f"{role} data: {facts['rows']:,} rows of {conversations.describe(data.source)}."]
    lines += summary.omissions_in_words(facts)
    if facts["truncated"] and data.source != builtin.LONG:  # whose rows are made to be cut
        lines.append(
            f"{facts['truncated']} examples were cut short; {facts['nothing_to_learn']} of them had nothing left to learn."
        )
    if name == "eval":
        trained_on = set(sets["train"].keys)
        if leaked := sum(key in trained_on for key in data.keys):
            lines.append(
                f"{leaked} of the {len(data)} validation rows are also in the training set, "
                "so the validation loss will be too low."
            )
    return "\n  ".join(lines)
