"""`accelerate launch --config_file FILE -m labkit.sft`, or `python -m labkit.sft` for one process."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from labkit.arguments import run_command
from labkit.training import conversations, launch, runs, startup
from labkit.training.options import sft_parser


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        options = sft_parser().parse_args(argv)
        if options.resume is not None and (done := runs.finished(options.output_dir, options.resume)):
            launch.say(f"{done} has finished already, so there is nothing to resume.")
            return 0
        data = conversations.from_options(options)
        folder, checkpoint = runs.claim(options.output_dir, options.resume) if launch.leads() else (None, None)
        launch.say("Loading the libraries and the model ...")
        with startup.heavy_imports():  # only now: bad input should not wait for them
            from labkit.training.trainer import train

        train(options, data, folder, checkpoint)
        return 0

    return run_command("labkit.sft", command)


if __name__ == "__main__":
    sys.exit(main())
