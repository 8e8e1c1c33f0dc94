"""One run, from the data to the report. A `Loop` supplies the model and the steps, and the rest is the same for all."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import math
import shlex
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from labkit.errors import Preempted, UserError
from labkit.finetune.data import batches
from labkit.finetune.data.encoding import Encoder, Row
from labkit.finetune.models import loading, stopping, tiny
from labkit.finetune.parallel import sharding
from labkit.finetune.training import checkpoints, format_v1, identity, inputs, model_card, report, validation
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.conventions import Conventions
from labkit.finetune.training.preemption import Preemption
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process, print_on_main
from labkit.rules import MOST_STEPS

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
        run = Run(config, sets, folder, checkpoint, source)
        loop.load_model(run, source)
    try:
        outcome = loop.train(run)
        if is_main_process():
            report.write(folder, run.config, run.data, outcome, eval_losses=run.eval_losses, resumed_from=checkpoint)
        _leave_the_group()
    finally:
        run.preemption.stop_listening()


def _leave_the_group() -> None:
    """No rank exits before the main process has finished writing, because the launcher would then end them all."""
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

    def __init__(
        self, config: RunConfig, sets: inputs.Sets, folder: Path, checkpoint: Path | None, source: str
    ) -> None:
        self.config, self.folder, self.checkpoint = config, folder, checkpoint
        self.resumed_seal = seal = checkpoints.read_seal(checkpoint) if checkpoint else None
        self.tokenizer = loading.load_tokenizer(
            config.model, trust_remote_code=config.trust_remote_code, chat_template=config.chat_template
        )
        self.conventions = conventions = Conventions.of(seal)
        self.generation_config = loading.load_generation_config(source, trust_remote_code=config.trust_remote_code)
        self.own_stops = stopping.stop_tokens(self.generation_config)  # before the template's are added
        self.data = inputs.tokenize(sets, config, self._encoder(), folder, conventions.masks)
        self.rows = self.data["train"].rows
        if config.packing:
            pack = batches.pack if conventions.packer == "trl" else format_v1.pack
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
            **dataclasses.asdict(conventions),
        )
        if checkpoint and seal:
            identity.require_same_run(checkpoint, seal, self.identity)

        self.eval_losses: list[dict[str, Any]] = seal.get("eval_losses", []) if seal else []
        if self.eval_losses and seal and seal["eval_sha256"] != self._eval_sha256:
            raise UserError(f"{checkpoint} was saved with another validation set: resume with the same.")
        self.progress = report.Progress(self.steps)
        self.preemption = Preemption()
        self._overflows = 0
        # A checkpoint is known to be good once a step has been taken from its weights.
        self._unproven = checkpoint
        self._last_good: Path | None = None

    def _encoder(self) -> Encoder:
        closing = None
        if self.conventions.teaches_stopping:
            closing = stopping.closing_token(self.own_stops, self.tokenizer, is_adapter=self.config.method != "full")
        if closing is not None:
            name = self.tokenizer.convert_ids_to_tokens(closing)
            print_on_main(f"The model does not stop where this chat template ends an answer, so it also learns {name}.")
        return Encoder(self.tokenizer, closing, requires_prompts=self.conventions.requires_prompts)

    def require_known_tokens(self, vocabulary: int) -> None:
        """`vocabulary` is the number of rows in the model's embedding."""
        highest = max(max(tokenized.rows.tokens_used) for tokenized in self.data.values())
        if highest >= vocabulary:
            raise UserError(
                f"The data holds the token {self.tokenizer.convert_ids_to_tokens(highest)!r}, number {highest:,}, and "
                f"{self.config.model} has only {vocabulary:,} embeddings: its tokenizer does not belong to its weights."
            )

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

    def begin_steps(self) -> None:
        self.progress.begin()
        self.preemption.listen()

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
        self.preemption.agree()

    def evaluates_after(self, steps_done: int) -> bool:
        """A pre-empted run has no time for it, and evaluates when it is resumed."""
        if steps_done == 0 or self.preemption.is_agreed:
            return False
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
        self.preemption.agree()
        return loss

    def saves_after(self, steps_done: int) -> bool:
        return steps_done % self.config.save_steps == 0 or self.preemption.is_agreed

    def before_saving(self, steps_done: int, model: torch.nn.Module) -> None:
        self._require_finite_weights(steps_done, model)
        if is_main_process():
            checkpoints.begin(self.checkpoint_path(steps_done))
        if dist.is_initialized():
            dist.barrier()

    def _require_finite_weights(self, steps_done: int, model: torch.nn.Module) -> None:
        if not all(all_gather_object(sharding.trained_weights_are_finite(model))):
            self._stop(f"Some weights are not finite after step {steps_done}")

    def checkpoint_path(self, steps_done: int) -> Path:
        return self.folder / f"checkpoint-{steps_done}"

    def seal_checkpoint(self, steps_done: int) -> None:
        """Call this once this rank has written its part. If the run is pre-empted, it ends here."""
        if dist.is_initialized():
            dist.barrier()
        self._unproven = path = self.checkpoint_path(steps_done)
        if is_main_process():
            if not (path / "tokenizer_config.json").exists():
                self.tokenizer.save_pretrained(path)
            checkpoints.seal(path, self.identity | {"eval_losses": self.eval_losses, "eval_sha256": self._eval_sha256})
        if self.preemption.is_agreed:
            _leave_the_group()
            raise Preempted(
                f"SIGTERM has stopped the run after step {steps_done} of {self.steps}, which is saved in {path}. "
                f"To go on, launch it again with --resume {shlex.quote(str(self.folder))}."
            )

    def before_final(self, model: torch.nn.Module, sample: dict[str, Any]) -> None:
        """No step follows the last one, so the sample's logits must show that the weights still work."""
        if not all(all_gather_object(all(map(math.isfinite, sample["last_logits"])))):
            self._stop(f"The model's logits are not finite after step {self.steps}")
        self._require_finite_weights(self.steps, model)
        self._accept_checkpoint()

    def describe_final(self, draft: Path, model: Any) -> None:
        """On the main process: write all that `final/` needs beside its weights."""
        self.tokenizer.save_pretrained(draft)
        model.generation_config.save_pretrained(draft)
        base = loading.lasting_name(self.config.model)
        if self.config.model in tiny.NAMES and self.config.method != "full":
            base = loading.lasting_name(str(self.folder / "base"))
        model_card.write(draft, base, is_adapter=self.config.method != "full")

    def _accept_checkpoint(self) -> None:
        """Only now may it replace older ones: weights can be finite, and yet so large that they give NaN."""
        if self._unproven is None:
            return
        self._last_good, self._unproven = self._unproven, None
        if self.config.keep_checkpoints and is_main_process():
            checkpoints.prune(self.folder, self.config.keep_checkpoints, self._best_checkpoint())

    def _best_checkpoint(self) -> Path | None:
        """Of the checkpoints that have a validation loss, the one with the lowest."""
        saved = checkpoints.sealed(self.folder)
        by_loss = [self.checkpoint_path(entry["step"]) for entry in sorted(self.eval_losses, key=lambda e: e["loss"])]
        return next((path for path in by_loss if path in saved), None)

    def _stop(self, what: str) -> NoReturn:
        kept = "No checkpoint is known to be good."
        if self._last_good:
            kept = f"The last good checkpoint is {self._last_good}."
        if dist.is_initialized():
            dist.barrier()  # so that the main process has finished with the checkpoints
        raise UserError(
            f"{what}: the run has diverged (non-finite numbers), so no model is saved. {kept} Try a lower --learning-rate."
        )
