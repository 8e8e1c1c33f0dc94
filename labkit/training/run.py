"""One run, from the data to the report. A `Loop` supplies the model and the steps, and the rest is the same for all."""

from __future__ import annotations

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from labkit.data import batches, encoding
from labkit.data.conversations import Data
from labkit.data.encoding import Row
from labkit.errors import UserError
from labkit.models import loading, tiny
from labkit.planner.setups import split_targets
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process, print_on_main
from labkit.training import folders, format_v1, report
from labkit.training.config import RunConfig

# A resumed run follows the same curve only if these flags are as they were.
_IDENTITY_FLAGS = (
    "model",
    "variant",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "quant_storage",
    "experts",
    "ep_size",
    "precision",
    "optimizer",
    "learning_rate",
    "warmup_steps",
    "router_aux_loss",
    "seed",
    "max_length",
    "packing",
)
_SAME_CHECKPOINTS = {"single": "ddp", "hsdp": "fsdp2"}  # strategies that can resume each other's runs


class Loop(ABC):
    """A way to train. Making one fills in what the config left open, refuses what cannot work, and joins the ranks."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @abstractmethod
    def load_model(self, run: Run, source: str) -> None:
        """`source` is a Hub id, or a folder that may be gone afterwards."""

    @abstractmethod
    def train(self, run: Run) -> report.Outcome:
        """Take the steps that remain after `run.checkpoint`, and save the result in `final`."""


def execute(make_loop: type[Loop], config: RunConfig, data: Data, claimed: tuple[Path, Path | None] | None) -> None:
    """`claimed` is the run's folder and the checkpoint to start from. Only the main process knows it."""
    # The source comes first: once the ranks have joined, `save_pretrained` writes only on rank 0.
    with _model_source(config.model) as source:
        loop = make_loop(config)
        from_main = all_gather_object(claimed)[0]
        assert from_main is not None
        folder, checkpoint = from_main
        run = Run(loop.config, data, folder, checkpoint)
        loop.load_model(run, source)
    outcome = loop.train(run)
    if is_main_process():
        report.write(folder, run.config, data, run.encoded, outcome, resumed_from=checkpoint)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@contextlib.contextmanager
def _model_source(model: str) -> Iterator[str]:
    """A Hub id or a folder. A tiny model is saved first, so that it is loaded, quantized and sharded as a real one is."""
    if model not in tiny.NAMES:
        yield model
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / model
        tiny.save(model, folder)
        yield str(folder)


class Run:
    """The rows that each step takes, and what makes this run the same as the one that it resumes."""

    def __init__(self, config: RunConfig, data: Data, folder: Path, checkpoint: Path | None) -> None:
        self.config, self.folder, self.checkpoint = config, folder, checkpoint
        self.resumed_seal = folders.read_seal(checkpoint) if checkpoint else None
        self.tokenizer = loading.load_tokenizer(config.model, trust_remote_code=config.trust_remote_code)
        self.encoded = _encode(data, self.tokenizer, config.seq_len)

        packer = format_v1.packer_of(self.resumed_seal) if self.resumed_seal else "trl"
        if config.packing:
            pack = batches.pack if packer == "trl" else format_v1.pack
            self.encoded.rows = pack(self.encoded.rows, config.seq_len)

        self.order = batches.order(len(self.rows), config.global_batch, config.max_steps, config.seed)
        self.steps = len(self.order) // config.global_batch
        self.identity = _identity(config, self.steps, data.sha256, packer)
        if checkpoint and self.resumed_seal:
            require_same_run(checkpoint, self.resumed_seal, self.identity)

    @property
    def rows(self) -> list[Row]:
        return self.encoded.rows

    def rows_of_step(self, step: int) -> list[Row]:
        """The global batch of a step, counted from 0."""
        size = self.config.global_batch
        return [self.rows[index] for index in self.order[step * size : (step + 1) * size]]

    @property
    def sample_ids(self) -> list[int]:
        """A few tokens, whose logits the report keeps, so that a reloaded copy of the model can be held against them."""
        return self.rows[0]["input_ids"][:16]

    def announce(self, *lines: str) -> None:
        for line in lines:
            print_on_main(line)
        if self.checkpoint:
            print_on_main(f"Resuming from {self.checkpoint}")

    def saves_after(self, steps_done: int) -> bool:
        return steps_done % self.config.save_steps == 0

    def checkpoint_path(self, steps_done: int) -> Path:
        return self.folder / f"checkpoint-{steps_done}"

    def seal_checkpoint(self, steps_done: int) -> None:
        """Every rank calls this once it has written its part."""
        if dist.is_initialized():
            dist.barrier()
        if is_main_process():
            folders.seal(self.checkpoint_path(steps_done), self.identity, self.config.keep_checkpoints)


def _encode(data: Data, tokenizer: Any, seq_len: int) -> encoding.Encoded:
    encoded = encoding.encode_all(data.examples, tokenizer, seq_len)
    if not encoded.rows:
        raise UserError(f"At --max-length {seq_len} every example is cut off before its answer.")
    if encoded.truncated:
        print_on_main(
            f"{encoded.truncated} examples were cut short; {encoded.dropped} of them had nothing left to learn."
        )
    return encoded


def _identity(config: RunConfig, steps: int, data_sha256: str, packer: str) -> dict[str, Any]:
    flags = config.as_flags()
    return {
        "strategy": config.strategy if config.experts is None else "ep",  # the kind of checkpoint
        "world_size": config.layout.world_size,
        "global_batch": config.global_batch,
        "max_steps": steps,
        "data_sha256": data_sha256,
        "packer": packer,
        **{name: flags[name] for name in _IDENTITY_FLAGS if name in flags},
    }


def require_same_run(checkpoint: Path, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    for name, now in identity.items():
        if name == "world_size" and not identity["strategy"].startswith("zero"):
            continue  # only DeepSpeed's files are tied to the number of ranks
        then = saved.get(name, now)
        if _comparable(name, then) != _comparable(name, now):
            raise UserError(f"{checkpoint} was saved with {name} {then}, and this run has {now}: resume with the same.")


def _comparable(name: str, value: Any) -> Any:
    if name == "strategy":
        return _SAME_CHECKPOINTS.get(value, value)
    if name == "lora_targets":
        return split_targets(value)
    return value
