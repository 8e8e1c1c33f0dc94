"""The two trainers' command lines, and `labkit data`, which shares their flags for reading a file."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from labkit import kernel_support, noise
from labkit.arguments import Parser, encoding, fraction, integer, not_negative, positive, print_json, run_command
from labkit.cli import run_file
from labkit.configs import layouts
from labkit.errors import UserError
from labkit.finetune.data import conversations, formats
from labkit.finetune.models import loading
from labkit.finetune.training import startup
from labkit.finetune.training.config import RunConfig
from labkit.ranks import launcher, refusals
from labkit.rules import LORA_TARGETS, METHOD, OPTIMIZER, PRECISION, QUANT_STORAGE


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """What decides how a data file is read and tokenized."""
    add = parser.add_argument
    add("--model", default="tiny", help="tiny, tiny-moe, tiny-mixtral, a Hub id or a folder (default: %(default)s)")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--split", default="train", help="of a Hub data set (default: train)")
    add("--encoding", type=encoding, default="utf-8", help="of the data files, such as cp1252 or gbk (default: utf-8)")
    add("--max-examples", type=integer(1), help="use only the first N rows")
    add(
        "--max-length",
        dest="seq_len",
        metavar="N",
        type=integer(2),
        default=512,
        help="cut examples to N tokens (default: 512)",
    )
    for name in formats.NAMEABLE_COLUMNS:
        add(f"--{name}-column", metavar="NAME", help=f"the column with the {name}, where its name is not a usual one")
    add(
        "--ignore-fields",
        metavar="A,B",
        type=LORA_TARGETS.check,
        default=(),
        help="columns or fields of messages to drop",
    )
    add("--skip-bad-rows", action="store_true", help="leave out and count the rows that would be refused")
    add(
        "--chat-template",
        metavar="FILE",
        help="a Jinja file or a model's folder; plain for labkit's built-in one; none to join the texts as they are",
    )
    add(
        "--packing",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="fill rows of --max-length with whole examples",
    )
    add("--batch", type=integer(1), default=4, help="rows on each rank, or TP group, in one pass (default: 4)")
    add("--grad-accum", type=integer(1), default=1, help="forward passes in one step (default: 1)")


def _trainer_parser(prog: str, description: str, other_settings: str) -> argparse.ArgumentParser:
    parser = Parser(prog=prog, description=description, epilog=other_settings)
    _add_reading_arguments(parser)
    add = parser.add_argument
    add("--config", metavar="FILE", help="a YAML file of these options, as `name: value`; the command line outranks it")
    add(
        "--dataset",
        help="a JSONL, JSON, CSV, parquet or text file, a Hub id, or builtin-long for rows that fill --max-length (default: the built-in order slips)",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either("--eval-dataset", metavar="FILE", help="rows for a validation loss; builtin is the held-out order slips")
    either("--eval-fraction", metavar="F", type=fraction, help="hold this share of --dataset out for it instead")
    add("--eval-split", default="test", help="of a Hub data set (default: test)")
    add(
        "--eval-steps",
        metavar="N",
        type=integer(1),
        help="evaluate every N steps and at the end (default: --save-steps)",
    )
    either = parser.add_mutually_exclusive_group().add_argument
    either("--max-steps", type=integer(1, 10**7), help="optimizer steps")
    either("--epochs", type=positive, help="passes over the data (default: 1)")
    add("--learning-rate", type=positive, help="default: 2e-5 for full, 2e-4 for adapters, 3e-3 for tiny models")
    add("--warmup-steps", type=integer(0), default=0, help="the rate rises for N steps, then falls to 0 (default: 0)")
    add("--router-aux-loss", type=not_negative, default=0.0, help="weight of the load-balancing loss (default: 0)")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute activations (default: on GPUs)")
    add("--hub-kernels", action="store_true", help="let transformers download faster GPU kernels from the Hub")
    add("--seed", type=integer(0, 2**32 - 1), default=0, help="default: 0")
    add("--output-dir", help="a folder with no run in it (default: the next free runs/sft-N)")
    add("--save-steps", type=integer(1), default=250, help="save a checkpoint every N steps (default: 250)")
    add(
        "--keep-checkpoints",
        metavar="N",
        type=integer(1),
        help="delete all but the newest N and the best (default: keep all)",
    )
    add(
        "--resume",
        nargs="?",
        const="",
        metavar="FROM",
        help="go on from the last whole checkpoint in --output-dir, or in FROM",
    )
    return parser


def sft_parser() -> argparse.ArgumentParser:
    parser = _trainer_parser(
        "labkit.sft",
        "Fine-tune a chat model with TRL's SFTTrainer.",
        "Any other setting of SFTConfig or LoraConfig is passed by its name: "
        "--lr-scheduler-type cosine --weight-decay 0.1 --lora-dropout 0.05.",
    )
    add = parser.add_argument
    add(
        "--variant",
        dest="method",
        choices=METHOD.choices,
        default="full",
        help="which weights train (default: full)",
    )
    add("--lora-rank", type=integer(1), default=16, help="default: 16")
    add("--lora-alpha", type=positive, default=32, help="default: 32")
    add(
        "--lora-targets",
        metavar="A,B",
        type=LORA_TARGETS.check,
        default=(),
        help="such as q_proj,v_proj (default: every linear layer but the head)",
    )
    add(
        "--quant-storage",
        choices=QUANT_STORAGE.choices,
        help="qlora under DDP: the type that holds the packed weights. Other strategies choose the one that they can shard",
    )
    add(
        "--precision",
        choices=PRECISION.choices,
        help="default: as the config says, else mixed on a GPU, fp16 on one with no bf16, and fp32 on a CPU",
    )
    add("--optimizer", choices=OPTIMIZER.choices, default="adamw", help="default: adamw")
    add("--report-to", nargs="+", default=["none"], help="TRL's loggers, such as tensorboard or wandb")
    return parser


def expert_parser() -> argparse.ArgumentParser:
    parser = _trainer_parser(
        "labkit.expert_sft",
        "Fine-tune a Mixtral or Qwen3-MoE in full, with its experts spread over ranks.",
        "It also takes --lr-scheduler-type, --lr-scheduler-kwargs, --weight-decay, --max-grad-norm, --adam-beta1, "
        "--adam-beta2 and --adam-epsilon, as transformers defines them.",
    )
    parser.set_defaults(model="tiny-moe")
    add = parser.add_argument
    add("--ep-size", type=integer(1), default=1, help="the ranks over which the experts are spread (default: 1)")
    add(
        "--experts",
        choices=("auto", *kernel_support.EXPERTS),
        default="auto",
        help="how they are computed (default: grouped, or loop on a card that is too old for it)",
    )
    add(
        "--precision",
        choices=kernel_support.PRECISIONS,
        help="all but bf16 keep fp32 master weights (default: mixed on a GPU that has bf16, and fp32 elsewhere)",
    )
    return parser


def _pop_columns(flags: dict[str, object]) -> dict[str, str]:
    named = {name: flags.pop(f"{name}_column") for name in formats.NAMEABLE_COLUMNS}
    return {ours: str(theirs) for ours, theirs in named.items() if theirs}


def run_config(args: argparse.Namespace) -> RunConfig:
    """The flags say what to train, and the launcher says on which ranks."""
    flags = dict(vars(args))
    if args.eval_steps and not (args.eval_dataset or args.eval_fraction):
        raise UserError("--eval-steps needs rows to evaluate on: add --eval-dataset or --eval-fraction.")
    layout = layouts.of_this_launch()
    ep_size = flags.pop("ep_size", 1)
    if layout.world_size % ep_size:
        raise UserError(f"--ep-size {ep_size} does not divide the {layout.world_size} ranks.")
    flags["layout"] = dataclasses.replace(layout, ep_size=ep_size)
    flags["columns"] = _pop_columns(flags)
    if "report_to" in flags:
        flags["report_to"] = tuple(flags["report_to"])
    return RunConfig(**flags)


def _train(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    def command() -> int:
        launcher.end_with_the_launcher()
        startup.train(run_config(run_file.parse(parser, sys.argv[1:] if argv is None else argv)))
        return 0

    return run_command(parser.prog, command, refusals.say)


def sft(argv: Sequence[str] | None = None) -> int:
    return _train(sft_parser(), argv)


def expert_sft(argv: Sequence[str] | None = None) -> int:
    return _train(expert_parser(), argv)


def data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="FILE", help="JSONL, JSON, CSV, parquet or text; or a Hub id, or builtin")
    _add_reading_arguments(parser)
    parser.add_argument("--world-size", type=integer(1), default=1, help="the ranks that will train (default: 1)")
    parser.add_argument("--example", metavar="N", type=integer(1), default=1, help="the row to show (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def data(args: argparse.Namespace) -> int:
    """Show what a model would learn from a data file, before any training."""
    from labkit.finetune.data import summary

    loaded = conversations.load(
        args.dataset,
        max_examples=args.max_examples,
        split=args.split,
        columns=_pop_columns(dict(vars(args))),
        ignore_fields=args.ignore_fields,
        skip_bad_rows=args.skip_bad_rows,
        encoding=args.encoding,
        seq_len=args.seq_len,
    )
    noise.hush()
    noise.quieten_hugging_face()
    tokenizer = loading.load_tokenizer(
        args.model, trust_remote_code=args.trust_remote_code, chat_template=args.chat_template
    )
    global_batch = args.batch * args.grad_accum * args.world_size
    found = summary.summarise(
        loaded,
        tokenizer,
        seq_len=args.seq_len,
        global_batch=global_batch,
        packing=args.packing,
        example=args.example,
        context=loading.context_of(args.model),
    )
    if args.json:
        print_json({"model": args.model, **found})
        return 0

    lengths = found["lengths"]
    packed = f"Packed, they fill {found['training_rows']:,} rows. " if args.packing else ""
    spans = found["example"]["spans"]
    lines = [
        f"{found['rows']:,} rows of {found['format']}, sha256 {found['sha256'][:16]}",
        f"Tokens in a row, for {args.model}: from {lengths['min']} to {lengths['max']}, median {lengths['median']:g}",
        f"At --max-length {args.seq_len}, {found['truncated']} rows are cut short, "
        f"and {found['nothing_to_learn']} keep nothing to learn.",
        f"An epoch has {found['tokens']:,} tokens, of which {found['loss_tokens']:,} carry loss.",
        f"{packed}At a global batch of {global_batch}, an epoch is {found['steps_per_epoch']:,} steps.",
        f"{found['duplicates']:,} rows are duplicates of an earlier row.",
        *summary.losses_in_words(found),
        *(f"Also skipped: {row}" for row in found["bad_rows"][1:]),
        *found["notes"],
        f"\nRow {args.example}, with the tokens that carry loss in [[ ]]:",
        "".join(f"[[{span['text']}]]" if span["loss"] else span["text"] for span in spans),
    ]
    print(summary.printable("\n".join(lines)))
    return 0
