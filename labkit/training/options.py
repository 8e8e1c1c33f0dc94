"""The trainer's command line."""

from __future__ import annotations

import argparse

from labkit.arguments import Parser, positive, whole


def sft_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="labkit.sft", description="Fine-tune a chat model with TRL's SFTTrainer.")
    add = parser.add_argument
    add("--variant", choices=["full", "lora"], default="full", help="which weights train (default: full)")
    add("--model", default="tiny", help="tiny (default), a Hub id or a folder")
    add("--dataset", help="a JSONL, JSON, CSV, parquet or text file (default: the built-in order slips)")
    add("--max-examples", type=whole(1), help="use only the first N rows")
    add("--max-length", type=whole(2), default=512, help="cut examples to N tokens (default: 512)")
    add("--batch", type=whole(1), default=4, help="examples on each rank in one forward pass (default: 4)")
    add("--grad-accum", type=whole(1), default=1, help="forward passes in one step (default: 1)")
    add("--max-steps", type=whole(1), help="optimizer steps (default: one pass over the data)")
    add(
        "--learning-rate",
        type=positive,
        help="default: 2e-5 for full, 2e-4 for adapters, 3e-3 for tiny models",
    )
    add("--lora-rank", type=whole(1), default=16, help="default: 16")
    add("--lora-alpha", type=positive, default=32, help="default: 32")
    add("--seed", type=whole(0, 2**32 - 1), default=0, help="default: 0")
    add("--output-dir", help="a folder with no run in it (default: the next free runs/sft-N)")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")
    return parser
