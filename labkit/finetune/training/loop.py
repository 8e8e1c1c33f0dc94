"""The interface of a training loop, and the order of a run's stages around it."""

from __future__ import annotations

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from labkit.finetune.models import tiny
from labkit.finetune.training import folders, inputs, report
from labkit.finetune.training.checkpoints import Opener
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.run import Run
from labkit.ranks.api import all_gather_object, leave_the_group
from labkit.ranks.launcher import is_main_process

Config = TypeVar("Config", bound=RunConfig)


class Loop(ABC, Generic[Config]):
    """A way to train: it loads a model, takes steps and saves. Its subclass of `RunConfig` says what it supports."""

    def __init__(self, config: Config) -> None:
        """Join the ranks into a process group. `config` is the result of `resolve`."""
        self.config = config

    @staticmethod
    @abstractmethod
    def resolve(config: Config) -> Config:
        """Fill in the options that are None, to suit this machine, and refuse what this machine cannot do."""

    @abstractmethod
    def load_model(self, run: Run, source: str) -> None:
        """Load the model from `source`: a Hub id, or a folder that may be deleted afterwards."""

    @abstractmethod
    def train(self, run: Run) -> report.Outcome:
        """Take the steps that remain after `run.checkpoint`, and save the result in `final`."""


def execute(
    make_loop: type[Loop[Config]], config: Config, sets: inputs.Sets, claim: folders.Claim | None, opener: Opener
) -> None:
    """Train the model and write the report. Every rank calls this, but only the main process has the `claim`."""
    # A tiny model is saved before the ranks join. After that, `save_pretrained` would write only on rank 0.
    with _model_source(config.model) as source:
        loop = make_loop(config)
        claim = all_gather_object(claim)[0]
        assert claim is not None
        run = Run(config, sets, claim, source, opener)
        loop.load_model(run, source)
    try:
        outcome = loop.train(run)
        if is_main_process():
            report.write(
                run.folder,
                config,
                run.data,
                outcome,
                eval_losses=run.eval_losses,
                resumed_from=claim.start,
                preparation=run.preparation,
            )
        leave_the_group()
    finally:
        run.preemption.stop_listening()


@contextlib.contextmanager
def _model_source(model: str) -> Iterator[str]:
    """Yield a Hub id or a folder. A tiny model gets a folder, so that it is loaded and sharded as a real model is."""
    if model not in tiny.NAMES:
        yield model
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / model
        tiny.save(model, folder)
        yield str(folder)
