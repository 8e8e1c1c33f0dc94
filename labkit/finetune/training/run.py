"""The part of a run that is the same under every loop."""

from __future__ import annotations

import hashlib
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from labkit.errors import Preempted, UserError
from labkit.finetune.data import batches
from labkit.finetune.data.encoding import Encoder, Row
from labkit.finetune.models import loading, stopping, tiny
from labkit.finetune.parallel import sharding
from labkit.finetune.training import checkpoints, folders, identity, inputs, model_card, validation
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.preemption import Preemption
from labkit.finetune.training.preparation import STANDARD
from labkit.finetune.training.progress import Progress
from labkit.ranks.api import all_gather_object, leave_the_group
from labkit.ranks.launcher import is_main_process, print_on_main
from labkit.rules import MOST_STEPS

# fp16's loss scale starts at 2**16 and halves at each overflow. After this many in a row, it is far below 1.
MOST_OVERFLOWS = 20


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


class Run:
    """Chooses the rows of each step, and does what comes between steps: checks, validation and checkpoints."""

    def __init__(
        self, config: RunConfig, sets: inputs.Sets, claim: folders.Claim, source: str, opener: checkpoints.Opener
    ) -> None:
        self.config = config
        self.folder = claim.folder
        self.opener = opener
        self.checkpoint = opener.checkpoint(claim.start) if claim.start else None
        self.preparation = opener.preparation(self.checkpoint.seal["preparation"]) if self.checkpoint else STANDARD

        self.tokenizer = loading.load_tokenizer(
            config.model, trust_remote_code=config.trust_remote_code, chat_template=config.chat_template
        )
        self.generation_config = loading.load_generation_config(source, trust_remote_code=config.trust_remote_code)
        self.own_stops = stopping.stop_tokens(self.generation_config)  # before the template's are added
        self.data = inputs.tokenize(sets, config, self._encoder(), self.folder)
        self.rows = self.data["train"].rows
        if config.packing:
            self.rows.packs = self.preparation.pack(self.rows.lengths, config.seq_len)

        self.steps = config.max_steps or batches.steps_in(config.epochs or 1, len(self.rows), config.global_batch)
        if self.steps > MOST_STEPS:
            raise UserError(f"This run would take {self.steps:,} steps, and the limit is {MOST_STEPS:,}.")
        self.order = batches.order(len(self.rows), config.global_batch, self.steps, config.seed)
        self.identity = identity.of(
            config,
            max_steps=self.steps,
            data_sha256=self.data["train"].facts["sha256"],
            exact_data_sha256=self.data["train"].exact_sha256,
            chat_template_sha256=hashlib.sha256(str(self.tokenizer.chat_template).encode()).hexdigest(),
            preparation=self.preparation.name,
        )
        self.eval_losses: list[dict[str, Any]] = []
        if self.checkpoint:
            self._continue_from(self.checkpoint)

        self.progress = Progress(self.steps)
        self.preemption = Preemption()
        self._overflows = 0
        # A checkpoint is known to be good only once a step has been taken from its weights.
        self._unproven = claim.start
        self._last_good: Path | None = None

    def _continue_from(self, checkpoint: checkpoints.Checkpoint) -> None:
        identity.require_same_run(checkpoint, self.config, self.identity)
        self.eval_losses = checkpoint.seal["eval_losses"]
        if self.eval_losses and checkpoint.seal["eval_sha256"] != self._eval_sha256:
            raise UserError(f"{checkpoint.path} was saved with another validation set: resume with the same set.")

    def _encoder(self) -> Encoder:
        closing = None
        if self.preparation.teaches_stopping:
            closing = stopping.closing_token(self.own_stops, self.tokenizer, is_adapter=self.config.trains_adapter)
        if closing is not None:
            name = self.tokenizer.convert_ids_to_tokens(closing)
            print_on_main(f"The model does not stop where this chat template ends an answer, so it also learns {name}.")
        return self.preparation.encoder(self.tokenizer, closing)

    def require_known_tokens(self, vocabulary: int) -> None:
        """Refuse data with a token that the model lacks. `vocabulary` is the number of rows in its embedding."""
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
        """Return the global batch of a step, counted from 0."""
        size = self.config.global_batch
        return [self.rows[index] for index in self.order[step * size : (step + 1) * size]]

    @property
    def sample_ids(self) -> list[int]:
        """Return a few tokens. The report keeps their logits, for comparison with a reloaded copy of the model."""
        return self.rows[0]["input_ids"][:16]

    def announce(self, *lines: str) -> None:
        for line in lines:
            print_on_main(line)
        if self.checkpoint:
            print_on_main(f"Resuming from {self.checkpoint.path}")

    def begin_steps(self) -> None:
        self.progress.begin()
        self.preemption.listen()

    # A loop calls these after each step. Every rank calls them with the same numbers, so all ranks stop together.

    def end_step(self, steps_done: int, loss: float, grad_norm: float, tokens_so_far: float) -> None:
        """Stop the run if the step has diverged. Otherwise report the step, and look for SIGTERM."""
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
        """Return whether validation is due. A pre-empted run has no time for it, and validates when it resumes."""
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
        _barrier()

    def _require_finite_weights(self, steps_done: int, model: torch.nn.Module) -> None:
        if not all(all_gather_object(sharding.trained_weights_are_finite(model))):
            self._stop(f"Some weights are not finite after step {steps_done}")

    def checkpoint_path(self, steps_done: int) -> Path:
        return self.folder / f"checkpoint-{steps_done}"

    def seal_checkpoint(self, steps_done: int) -> None:
        """Seal the checkpoint, once this rank has written its part. A pre-empted run ends here."""
        _barrier()
        path = self.checkpoint_path(steps_done)
        self._unproven = path
        if is_main_process():
            if not (path / "tokenizer_config.json").exists():
                self.tokenizer.save_pretrained(path)
            checkpoints.seal(path, self.identity | {"eval_losses": self.eval_losses, "eval_sha256": self._eval_sha256})
        if self.preemption.is_agreed:
            leave_the_group()
            raise Preempted(
                f"SIGTERM has stopped the run after step {steps_done} of {self.steps}, which is saved in {path}. "
                f"To continue, launch it again with --resume {shlex.quote(str(self.folder))}."
            )

    def before_final(self, model: torch.nn.Module, sample: dict[str, Any]) -> None:
        """Check that the final weights work. No later step would show a fault, so the sample's logits must."""
        is_finite = all(map(math.isfinite, sample["last_logits"]))
        if not all(all_gather_object(is_finite)):
            self._stop(f"The model's logits are not finite after step {self.steps}")
        self._require_finite_weights(self.steps, model)
        self._accept_checkpoint()

    def describe_final(self, draft: Path, model: Any) -> None:
        """Write all that `final/` needs besides its weights. Only the main process calls this."""
        self.tokenizer.save_pretrained(draft)
        model.generation_config.save_pretrained(draft)
        base = loading.lasting_name(self.config.model)
        if self.config.model in tiny.NAMES and self.config.trains_adapter:
            base = loading.lasting_name(str(self.folder / "base"))
        model_card.write(draft, base, is_adapter=self.config.trains_adapter)

    def _accept_checkpoint(self) -> None:
        """Let the newest checkpoint replace older ones, now that a step from it has worked.

        Finite weights are not proof enough, because they can be so large that they give NaN.
        """
        if self._unproven is None:
            return
        self._last_good = self._unproven
        self._unproven = None
        if self.config.keep_checkpoints and is_main_process():
            checkpoints.prune(self.folder, self.config.keep_checkpoints, self._best_checkpoint(), self.opener)

    def _best_checkpoint(self) -> Path | None:
        """Return the saved checkpoint with the lowest validation loss, if any has one."""
        saved = checkpoints.sealed(self.folder)
        for entry in sorted(self.eval_losses, key=lambda entry: entry["loss"]):
            if (path := self.checkpoint_path(entry["step"])) in saved:
                return path
        return None

    def _stop(self, what: str) -> NoReturn:
        kept = "No checkpoint is known to be good."
        if self._last_good:
            kept = f"The last good checkpoint is {self._last_good}."
        _barrier()  # so that the main process has finished with the checkpoints
        raise UserError(
            f"{what}: the run has diverged (non-finite numbers), so no model is saved. {kept} Try a lower --learning-rate."
        )
