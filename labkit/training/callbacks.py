"""What `labkit.sft` does between the trainer's steps."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from labkit.errors import UserError
from labkit.ranks.recording import record
from labkit.training import checkpoints, launch, weights
from labkit.training.progress import Progress


class Reporting(TrainerCallback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.begin()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.progress.step(state.global_step, logs["loss"], logs["num_tokens"])


class Checkpoints(TrainerCallback):
    def __init__(self, options: argparse.Namespace, identity: dict[str, Any]) -> None:
        self.options, self.identity = options, identity

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step % self.options.save_steps == 0

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if dist.is_initialized():
            dist.barrier()
        if launch.leads():
            checkpoints.seal(
                Path(args.output_dir, f"checkpoint-{state.global_step}"), self.identity, self.options.keep_checkpoints
            )


class Inspection(TrainerCallback):
    """Counts what this rank holds once the model is wrapped, and on gloo the bytes of the first step's collectives."""

    def __init__(self, model: Any, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        self.before = self.census = weights.census(model)
        self.traffic: dict[str, int] | None = None
        self.first_step = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.census = weights.census(self.model) | {
            name: self.before[name] for name in ("total", "trainable", "quantized")
        }
        local, total = self.census["local"], self.census["total"]
        if self.options.quant_storage == "uint8" and launch.shard_size() > 1:
            launch.say(
                f"With uint8 storage, each rank holds {self.census['local_quantized']:,} of {self.census['quantized']:,} quantized weights."
            )
        elif launch.shard_size() > 1 and local >= total:
            raise UserError(
                f"The config asks for {launch.strategy()}, but this rank holds all {total:,} parameters: nothing is sharded."
            )
        if dist.is_initialized() and args.device.type == "cpu":
            self.recording = self.first_step.enter_context(record())
            self.traffic = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.first_step.close()
        if self.traffic == {}:
            self.traffic = self.recording.bytes_by_kind()
