"""The two trainers' command lines, and `labkit data`, which shares their flags for reading a file."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence

from labkit import kernel_support, noise
from labkit.arguments import Parser, integer, not_negative, positive, print_json, run_command
from labkit.configs import layouts
from labkit.data import conversations, encoding
from labkit.errors import UserError
from labkit.models import loading
from labkit.planner.setups import CHOICES, QUANT_STORAGE, split_targets
from labkit.training import startup
from labkit.training.config import RunConfig


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """What decides how a data file is read and tokenized."""
    add = parser.add_argument
    add("--model", default="tiny", help="tiny, tiny-moe, tiny-mixtral, a Hub id or a folder (default: %(default)s)")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--split", default="train", help="of a Hub data set (default: train)")
    add("--max-examples", type=integer(1), help="use only the first N rows")
    add(
        "--max-length",
        dest="seq_len",
        metavar="N",
        type=integer(2),
        default=512,
        help="cut examples to N tokens (default: 512)",
    )
    for name in conversations.NAMEABLE_COLUMNS:
        add(f"--{name}-column", metavar="NAME", help=f"the column with the {name}, where its name is not a usual one")


def _trainer_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = Parser(prog=prog, description=description)
    _add_reading_arguments(parser)
    add = parser.add_argument
    add("--dataset", help="a JSONL, JSON, CSV, parquet or text file, or a Hub id (default: the built-in order slips)")
    add(
        "--packing",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="fill rows of --max-length with whole examples",
    )
    add("--batch", type=integer(1), default=4, help="rows on each rank in one forward pass (default: 4)")
    add("--grad-accum", type=integer(1), default=1, help="forward passes in one step (default: 1)")
    add("--max-steps", type=integer(1, 10**7), help="optimizer steps (default: one pass over the data)")
    add("--learning-rate", type=positive, help="default: 2e-5 for full, 2e-4 for adapters, 3e-3 for tiny models")
    add("--warmup-steps", type=integer(0), default=0, help="the rate rises for N steps, then falls to 0 (default: 0)")
    add("--router-aux-loss", type=not_negative, default=0.0, help="weight of the load-balancing loss (default: 0)")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute activations (default: on GPUs)")
    add("--seed", type=integer(0, 2**32 - 1), default=0, help="default: 0")
    add("--output-dir", help="a folder with no run in it (default: the next free runs/sft-N)")
    add("--save-steps", type=integer(1), default=250, help="save a checkpoint every N steps (default: 250)")
    add("--keep-checkpoints", metavar="N", type=integer(1), help="delete all but the newest N (default: keep all)")
    add(
        "--resume",
        nargs="?",
        const="",
        metavar="FROM",
        help="go on from the last whole checkpoint in --output-dir, or in FROM",
    )
    return parser


def sft_parser() -> argparse.ArgumentParser:
    parser = _trainer_parser("labkit.sft", "Fine-tune a chat model with TRL's SFTTrainer.")
    add = parser.add_argument
    add(
        "--variant",
        dest="method",
        choices=CHOICES["method"],
        default="full",
        help="which weights train (default: full)",
    )
    add("--lora-rank", type=integer(1), default=16, help="default: 16")
    add("--lora-alpha", type=positive, default=32, help="default: 32")
    add(
        "--lora-targets",
        metavar="A,B",
        type=split_targets,
        default=(),
        help="such as q_proj,v_proj (default: every linear layer but the head)",
    )
    add(
        "--quant-storage",
        choices=QUANT_STORAGE,
        help="qlora: the type that holds the packed weights (default: the one that shards)",
    )
    add(
        "--precision",
        choices=CHOICES["precision"],
        help="default: as the config says, else mixed on a GPU and fp32 on a CPU",
    )
    add("--optimizer", choices=CHOICES["optimizer"], default="adamw", help="default: adamw")
    add("--report-to", nargs="+", default=["none"], help="TRL's loggers, such as tensorboard or wandb")
    return parser


def expert_parser() -> argparse.ArgumentParser:
    parser = _trainer_parser(
        "labkit.expert_sft", "Fine-tune a Mixtral or Qwen3-MoE in full, with its experts spread over ranks."
    )
    parser.set_defaults(model="tiny-moe")
    add = parser.add_argument
    add("--ep-size", type=integer(1), default=1, help="the ranks over which the experts are spread (default: 1)")
    add("--experts", choices=kernel_support.EXPERTS, default="grouped", help="how they are computed (default: grouped)")
    add(
        "--precision",
        choices=kernel_support.PRECISIONS,
        help="mixed keeps fp32 master weights, and bf16 does not (default: bf16 on a GPU, and fp32 on a CPU)",
    )
    return parser


def _pop_columns(flags: dict[str, object]) -> dict[str, str]:
    named = {name: flags.pop(f"{name}_column") for name in conversations.NAMEABLE_COLUMNS}
    return {ours: str(theirs) for ours, theirs in named.items() if theirs}


def run_config(args: argparse.Namespace) -> RunConfig:
    """The flags say what to train, and the launcher says on which ranks."""
    flags = dict(vars(args))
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
        startup.train(run_config(parser.parse_args(argv)))
        return 0

    return run_command(parser.prog, command)


def sft(argv: Sequence[str] | None = None) -> int:
    return _train(sft_parser(), argv)


def expert_sft(argv: Sequence[str] | None = None) -> int:
    return _train(expert_parser(), argv)


def data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="FILE", help="JSONL, JSON, CSV, parquet or text; or a Hub id, or builtin")
    _add_reading_arguments(parser)
    parser.add_argument("--example", metavar="N", type=integer(1), default=1, help="the row to show (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def data(args: argparse.Namespace) -> int:
    """Show what a model would learn from a data file, before any training."""
    columns = _pop_columns(dict(vars(args)))
    loaded = conversations.load(args.dataset, max_examples=args.max_examples, split=args.split, columns=columns)
    if args.example > len(loaded.examples):
        raise UserError(f"--example is {args.example}, and there are {len(loaded.examples)} rows.")
    noise.hush()
    noise.quieten_hugging_face()
    tokenizer = loading.load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    summary = encoding.summarise(loaded, tokenizer, args.seq_len, loaded.examples[args.example - 1])
    if args.json:
        print_json({"model": args.model, **summary})
        return 0

    lengths = summary["lengths"]
    print(f"{summary['rows']:,} rows of {summary['format']}, sha256 {summary['sha256'][:16]}")
    print(f"Tokens in a row, for {args.model}: from {lengths['min']} to {lengths['max']}, median {lengths['median']:g}")
    print(
        f"At --max-length {args.seq_len}, {summary['truncated']} rows are cut short, "
        f"and {summary['nothing_to_learn']} keep nothing to learn."
    )
    print(f"\nRow {args.example}, with the tokens that carry loss in [[ ]]:")
    spans = summary["example"]["spans"]
    print(_printable("".join(f"[[{span['text']}]]" if span["loss"] else span["text"] for span in spans)))
    return 0


def _printable(text: str) -> str:
    """With control characters spelt out, so that a data file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
