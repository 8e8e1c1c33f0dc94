"""`accelerate launch --config_file FILE -m labkit.sft`, or `python -m labkit.sft` for one process."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from labkit.arguments import run_command
from labkit.training import conversations, runs, startup
from labkit.training.options import sft_parser


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        options = sft_parser().parse_args(argv)
        data = conversations.load(options.dataset, max_examples=options.max_examples, seed=options.seed)
        leader = os.environ.get("RANK", "0") == "0"
        folder = runs.claim_folder(options.output_dir) if leader else None
        if leader:
            print("Loading the libraries and the model ...", flush=True)
        with startup.heavy_imports():  # only now: bad input should not wait for them
            from labkit.training.trainer import train

        train(options, data, folder)
        return 0

    return run_command("labkit.sft", command)


if __name__ == "__main__":
    sys.exit(main())
