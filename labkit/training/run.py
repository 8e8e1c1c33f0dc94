"""One run, from the data to the report. A `Loop` supplies the model and the steps, and the rest is the same for all."""

from __future__ import annotations

import contextlib
import hashlib
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from labkit.data import batches
from labkit.data.encoding import Row
from labkit.errors import UserError
from labkit.models import loading, tiny
from labkit.parallel import sharding
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process, print_on_main
from labkit.training import folders, format_v1, identity, inputs, report, validation
from labkit.training.config import RunConfig

MOST_STEPS = 10**7
MOST_OVERFLOWS = 20  # in a row. fp16's loss scale starts at 2**16 and halves with each, so by then it is below 1


class Loop(ABC):
    """A way to train. Making one, from a config that it has resolved, joins the ranks."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @staticmethod
    @abstractmethod
    def resolve(config: RunConfig) -> RunConfig:
        """Fill in what the config left open, to suit this machine, and refuse what this machine cannot do."""

    @abstractmethod
    def load_model(self, run: Run, source: str) -> None:
        """`source` is a Hub id, or a folder that may be gone afterwards."""

    @abstractmethod
    def train(self, run: Run) -> report.Outcome:
        """Take the steps that remain after `run.checkpoint`, and save the result in `final`."""


def execute(
    make_loop: type[Loop], config: RunConfig, sets: inputs.Sets, claimed: tuple[Path, Path | None] | None
) -> None:
    """`claimed` is the run's folder and the checkpoint to start from. Only the main process knows it."""
    # The source comes first: once the ranks have joined, `save_pretrained` writes only on rank 0.
    with _model_source(config.model) as source:
        loop = make_loop(config)
        from_main = all_gather_object(claimed)[0]
        assert from_main is not None
        folder, checkpoint = from_main
        run = Run(config, sets, folder, checkpoint)
        loop.load_model(run, source)
    outcome = loop.train(run)
    if is_main_process():
        report.write(folder, run.config, run.data, outcome, eval_losses=run.eval_losses, resumed_from=checkpoint)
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
    """The rows that each step takes, and what happens between steps: the checks, the validation and the checkpoints."""

    def __init__(self, config: RunConfig, sets: inputs.Sets, folder: Path, checkpoint: Path | None) -> None:
        self.config, self.folder, self.checkpoint = config, folder, checkpoint
        self.resumed_seal = seal = folders.read_seal(checkpoint) if checkpoint else None
        self.tokenizer = loading.load_tokenizer(
            config.model, trust_remote_code=config.trust_remote_code, chat_template=config.chat_template
        )
        masks, packer = format_v1.masks_of(seal), format_v1.packer_of(seal)
        self.data = inputs.tokenize(sets, config, self.tokenizer, folder, masks)
        self.rows = self.data["train"].rows
        if config.packing:
            pack = batches.pack if packer == "trl" else format_v1.pack
            self.rows.packs = pack(self.rows.lengths, config.seq_len)

        self.steps = config.max_steps or batches.steps_in(config.epochs or 1, len(self.rows), config.global_batch)
        if self.steps > MOST_STEPS:
            raise UserError(f"That would be {self.steps:,} steps, and the limit is {MOST_STEPS:,}.")
        self.order = batches.order(len(self.rows), config.global_batch, self.steps, config.seed)
        self.identity = identity.of(
            config,
            max_steps=self.steps,
            data_sha256=self.data["train"].facts["sha256"],
            exact_data_sha256=self.data["train"].exact_sha256,
            chat_template_sha256=hashlib.sha256(str(self.tokenizer.chat_template).encode()).hexdigest(),
            masks=masks,
            packer=packer,
        )
        if checkpoint and seal:
            identity.require_same_run(checkpoint, seal, self.identity)

        self.eval_losses: list[dict[str, Any]] = seal.get("eval_losses", []) if seal else []
        if self.eval_losses and seal and seal["eval_sha256"] != self._eval_sha256:
            raise UserError(f"{checkpoint} was saved with another validation set: resume with the same.")
        self.progress = report.Progress(self.steps)
        self._overflows = 0
        # A checkpoint is known to be good once a step has been taken from its weights.
        self._unproven = checkpoint
        self._last_good: Path | None = None

    @property
    def _eval_sha256(self) -> str | None:
        return self.data["eval"].exact_sha256 if "eval" in self.data else None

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

    # After each step. Every rank calls each of these, with the same numbers, and so all stop together.

    def end_step(self, steps_done: int, loss: float, grad_norm: float, tokens_so_far: float) -> None:
        if not math.isfinite(loss):
            self._stop(f"The loss is {loss} at step {steps_done}")
        is_finite = 0 <= grad_norm < math.inf  # DeepSpeed gives -1 for a norm that is not finite
        self._overflows = 0 if is_finite else self._overflows + 1
        allowed = MOST_OVERFLOWS if self.config.precision == "fp16" else 0  # the scaler skips such a step
        if self._overflows > allowed:
            self._stop(f"The gradients' norm is {math.nan if grad_norm < 0 else grad_norm} at step {steps_done}")
        if is_finite:
            self._accept_checkpoint()
        self.progress.step(steps_done, loss, tokens_so_far)

    def evaluates_after(self, steps_done: int) -> bool:
        is_due = steps_done % (self.config.eval_steps or self.config.save_steps) == 0 or steps_done == self.steps
        is_done = any(entry["step"] == steps_done for entry in self.eval_losses[-1:])
        return "eval" in self.data and is_due and not is_done

    def evaluate(self, steps_done: int, summed_loss: Callable[[list[Row]], torch.Tensor]) -> float:
        with self.progress.paused():
            loss = validation.mean_loss(self.data["eval"].rows, self.config.batch, self.config.layout, summed_loss)
        if not math.isfinite(loss):
            self._stop(f"The validation loss is {loss} after step {steps_done}")
        self.eval_losses.append({"step": steps_done, "loss": loss})
        self.progress.evaluated(steps_done, loss)
        return loss

    def saves_after(self, steps_done: int) -> bool:
        return steps_done % self.config.save_steps == 0

    def before_saving(self, steps_done: int, model: torch.nn.Module) -> None:
        if not all(all_gather_object(sharding.trained_weights_are_finite(model))):
            self._stop(f"Some weights are not finite after step {steps_done}")
        if is_main_process():
            folders.mark_as_ours(self.folder)
        if dist.is_initialized():
            dist.barrier()

    def checkpoint_path(self, steps_done: int) -> Path:
        return self.folder / f"checkpoint-{steps_done}"

    def seal_checkpoint(self, steps_done: int) -> None:
        """Once this rank has written its part."""
        if dist.is_initialized():
            dist.barrier()
        self._unproven = path = self.checkpoint_path(steps_done)
        if is_main_process():
            if not (path / "tokenizer_config.json").exists():
                self.tokenizer.save_pretrained(path)
            folders.seal(path, self.identity | {"eval_losses": self.eval_losses, "eval_sha256": self._eval_sha256})

    def before_final(self, model: torch.nn.Module, sample: dict[str, Any]) -> None:
        """No step follows the last one, so the sample's logits must show that the weights still work."""
        if not all(all_gather_object(all(map(math.isfinite, sample["last_logits"])))):
            self._stop(f"The model's logits are not finite after step {self.steps}")
        self.before_saving(self.steps, model)
        self._accept_checkpoint()

    def _accept_checkpoint(self) -> None:
        """Only now may it replace older ones: weights can be finite, and yet so large that they give NaN."""
        if self._unproven is None:
            return
        self._last_good, self._unproven = self._unproven, None
        if self.config.keep_checkpoints and is_main_process():
            folders.prune(self.folder, self.config.keep_checkpoints)

    def _stop(self, what: str) -> NoReturn:
        kept = "No checkpoint is known to be good."
        if self._last_good:
            kept = f"The last good checkpoint is {self._last_good}."
        if dist.is_initialized():
            dist.barrier()  # so that the main process has finished with the checkpoints
        raise UserError(
            f"{what}: the run has diverged (non-finite numbers), so no model is saved. {kept} Try a lower --learning-rate."
        )
