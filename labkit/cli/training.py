"""The command lines of the two trainers, and of `labkit data`, which shares their options for reading a file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from labkit import noise
from labkit.arguments import integer, print_json, run_command
from labkit.cli import run_file
from labkit.finetune.data import conversations, summary
from labkit.finetune.models import loading
from labkit.finetune.training import startup
from labkit.finetune.training.config import DataOptions, RunConfig
from labkit.finetune.training.expert_config import ExpertConfig
from labkit.finetune.training.trl_config import TrlConfig
from labkit.migrate.checkpoints import Opener
from labkit.options import add_flags, given, options_of
from labkit.ranks import launcher, refusals

TRAINERS: dict[str, type[RunConfig]] = {trainer.command: trainer for trainer in (TrlConfig, ExpertConfig)}


def _train(trainer: type[RunConfig], argv: Sequence[str] | None) -> int:
    def command() -> int:
        launcher.end_with_the_launcher()
        startup.train(run_file.parse(trainer, sys.argv[1:] if argv is None else argv), Opener())
        return 0

    return run_command(trainer.command, command, refusals.say)


def sft(argv: Sequence[str] | None = None) -> int:
    return _train(TrlConfig, argv)


def expert_sft(argv: Sequence[str] | None = None) -> int:
    return _train(ExpertConfig, argv)


def data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="FILE", help="A JSONL, JSON, CSV, parquet or text file, a Hub id, or builtin.")
    add_flags(parser, options_of(DataOptions).values())
    add("--world-size", metavar="N", type=integer(1), default=1, help="The ranks that will train. Default: 1.")
    add("--example", metavar="N", type=integer(1), default=1, help="The number of the row to show. Default: 1.")
    add("--json", action="store_true", help="Print the findings as JSON.")


def data(args: argparse.Namespace) -> int:
    """Show what a model would learn from a data file, before any training."""
    options = DataOptions(**given(vars(args), options_of(DataOptions).values()))
    loaded = conversations.load(
        args.dataset, max_examples=options.max_examples, split=options.split, **options.reading_options()
    )
    noise.hush()
    noise.quieten_hugging_face()
    tokenizer = loading.load_tokenizer(
        options.model, trust_remote_code=options.trust_remote_code, chat_template=options.chat_template
    )
    global_batch = options.batch * options.grad_accum * args.world_size
    found = summary.summarise(
        loaded,
        tokenizer,
        seq_len=options.seq_len,
        global_batch=global_batch,
        packing=options.packing,
        example=args.example,
        context=loading.context_of(options.model),
    )
    if args.json:
        print_json({"model": options.model, **found})
        return 0

    lengths = found["lengths"]
    packed = f"Packed, they fill {found['training_rows']:,} rows. " if options.packing else ""
    spans = found["example"]["spans"]
    cut = _counted(found["truncated"], "row is", "rows are")
    emptied = _counted(found["nothing_to_learn"], "has", "have")
    steps = _counted(found["steps_per_epoch"], "step", "steps")
    duplicates = _counted(found["duplicates"], "row is a duplicate", "rows are duplicates")
    lines = [
        f"{found['rows']:,} rows of {found['format']}, sha256 {found['sha256'][:16]}",
        f"Tokens in a row, for {options.model}: from {lengths['min']} to {lengths['max']}, median {lengths['median']:g}",
        f"At --max-length {options.seq_len}, {cut} cut short, and {emptied} nothing left to learn.",
        f"An epoch has {found['tokens']:,} tokens, of which {found['loss_tokens']:,} carry loss.",
        f"{packed}At a global batch of {global_batch}, an epoch is {steps}.",
        f"{duplicates} of an earlier row.",
        *summary.omissions_in_words(found),
        *(f"Also skipped: {row}" for row in found["bad_rows"][1:]),
        *found["notes"],
        f"\nRow {args.example}, with the tokens that carry loss in [[ ]]:",
        "".join(f"[[{span['text']}]]" if span["loss"] else span["text"] for span in spans),
    ]
    print(summary.printable("\n".join(lines)))
    return 0


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
