"""Write commented accelerate and DeepSpeed configs for each strategy. A file that you have edited is kept."""

from __future__ import annotations

import argparse
from pathlib import Path

from labkit import configs
from labkit.arguments import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path)
    add("--processes", type=whole(1, 100_000), default=2, help="ranks, over all nodes (default: 2)")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto is cuda if each rank can have a card here",
    )
    add("--nodes", type=whole(1), default=1, help="more than 1 also writes train.sbatch")
    add("--shard-size", type=whole(1), help="HSDP: the ranks that share one copy (default: a node, or half the ranks)")
    add("--reshard", action=argparse.BooleanOptionalAction, default=True, help="FSDP2: free each layer after forward")
    add("--offload", action="store_true", help="keep what is sharded in the host's memory")


def run(args: argparse.Namespace) -> int:
    options = vars(args)
    print(*configs.write(options.pop("folder").expanduser().resolve(), **options).values(), sep="\n")
    return 0
