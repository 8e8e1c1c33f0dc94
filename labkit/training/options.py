"""The trainers' command lines."""

from __future__ import annotations

import argparse

from labkit.arguments import Parser, not_negative, positive, whole
from labkit.planner.setups import CHOICES
from labkit.training import tiny
from labkit.training.experts import rungs


def add_reading(parser: argparse.ArgumentParser) -> None:
    """What decides how a data file is read and tokenized."""
    add = parser.add_argument
    add("--model", default="tiny", help="tiny, tiny-moe, tiny-mixtral, a Hub id or a folder (default: %(default)s)")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    add("--split", default="train", help="of a Hub data set (default: train)")
    add("--max-examples", type=whole(1), help="use only the first N rows")
    add("--max-length", type=whole(2), default=512, help="cut examples to N tokens (default: 512)")
    for name in ("prompt", "completion", "messages", "text"):
        add(f"--{name}-column", metavar="NAME", help=f"the column with the {name}, where its name is not a usual one")


def _shared(prog: str, description: str) -> argparse.ArgumentParser:
    parser = Parser(prog=prog, description=description)
    add_reading(parser)
    add = parser.add_argument
    add("--dataset", help="a JSONL, JSON, CSV, parquet or text file, or a Hub id (default: the built-in order slips)")
    add(
        "--packing",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="fill rows of --max-length with whole examples",
    )
    add("--batch", type=whole(1), default=4, help="rows on each rank in one forward pass (default: 4)")
    add("--grad-accum", type=whole(1), default=1, help="forward passes in one step (default: 1)")
    add("--max-steps", type=whole(1, 10**7), help="optimizer steps (default: one pass over the data)")
    add("--learning-rate", type=positive, help="default: 2e-5 for full, 2e-4 for adapters, 3e-3 for tiny models")
    add("--warmup-steps", type=whole(0), default=0, help="the rate rises for N steps, then falls to 0 (default: 0)")
    add("--router-aux-loss", type=not_negative, default=0.0, help="weight of the load-balancing loss (default: 0)")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="recompute activations (default: on GPUs)")
    add("--seed", type=whole(0, 2**32 - 1), default=0, help="default: 0")
    add("--output-dir", help="a folder with no run in it (default: the next free runs/sft-N)")
    add("--save-steps", type=whole(1), default=250, help="save a checkpoint every N steps (default: 250)")
    add("--keep-checkpoints", metavar="N", type=whole(1), help="delete all but the newest N (default: keep all)")
    add(
        "--resume",
        nargs="?",
        const="",
        metavar="FROM",
        help="go on from the last whole checkpoint in --output-dir, or in FROM",
    )
    return parser


def sft_parser() -> argparse.ArgumentParser:
    parser = _shared("labkit.sft", "Fine-tune a chat model with TRL's SFTTrainer.")
    add = parser.add_argument
    add("--variant", choices=CHOICES["method"], default="full", help="which weights train (default: full)")
    add("--lora-rank", type=whole(1), default=16, help="default: 16")
    add("--lora-alpha", type=positive, default=32, help="default: 32")
    add("--lora-targets", metavar="A,B", help="such as q_proj,v_proj (default: every linear layer but the head)")
    add(
        "--quant-storage",
        choices=["bfloat16", "float16", "float32", "uint8"],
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
    parser = _shared(
        "labkit.expert_sft", "Fine-tune a Mixtral or Qwen3-MoE in full, with its experts spread over ranks."
    )
    parser.set_defaults(model="tiny-moe")
    add = parser.add_argument
    add("--ep-size", type=whole(1), default=1, help="the ranks over which the experts are spread (default: 1)")
    add("--experts", choices=rungs.EXPERTS, default="grouped", help="how they are computed (default: grouped)")
    add("--precision", choices=rungs.PRECISIONS, help="default: bf16 on a GPU, and fp32 on a CPU")
    return parser


def learning_rate(options: argparse.Namespace) -> float:
    full = getattr(options, "variant", "full") == "full"
    return options.learning_rate or (3e-3 if options.model in tiny.NAMES else 2e-5 if full else 2e-4)
