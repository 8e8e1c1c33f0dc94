"""What a launched rank does before it imports the libraries."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import os
from collections.abc import Iterator, Sequence

from labkit import noise, processes
from labkit.arguments import run_command
from labkit.ranks import loopback
from labkit.training import conversations, launch, runs


@contextlib.contextmanager
def heavy_imports() -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        processes.die_with_parent()  # torchrun gives each rank a session of its own, which would outlive it
    loopback.stay_on_this_machine()
    noise.hush()
    gc.disable()  # collecting during these imports costs over a second and frees nothing
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(parser: argparse.ArgumentParser, trainer: str, argv: Sequence[str] | None = None) -> int:
    """Check the input, and only then import the module `trainer` and call its `train`: bad input should not wait."""

    def command() -> int:
        options = parser.parse_args(argv)
        if options.resume is not None and (done := runs.finished(options.output_dir, options.resume)):
            launch.say(f"{done} has finished already, so there is nothing to resume.")
            return 0
        data = conversations.from_options(options)
        folder, checkpoint = runs.claim(options.output_dir, options.resume) if launch.leads() else (None, None)
        launch.say("Loading the libraries and the model ...")
        with heavy_imports():
            module = importlib.import_module(trainer)
        module.train(options, data, folder, checkpoint)
        return 0

    return run_command(parser.prog, command)
