"""Connect TRL's SFTTrainer to a `Run`: its rows, its validation loss, and its choice of when to save."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from transformers import TrainerCallback
from trl import SFTTrainer

from labkit.errors import UserError
from labkit.finetune.data.encoding import Row
from labkit.finetune.parallel import packed_codes, sharding
from labkit.finetune.training import (
    split_checkpoints,
)
from labkit.finetune.training.run import Run
from labkit.finetune.training.trl_config import TrlConfig
from labkit.ranks.launcher import is_main_process
from labkit.ranks.recording import Recording, record


class RunTrainer(SFTTrainer):
    """TRL's trainer, with the run's rows and the run's validation loss."""

    data_collator: Any
    control: Any

    def __init__(self, run: Run, model: Any, args: Any, adapter: Any) -> None:
        # The data set holds only row numbers, so that no rank copies the tokens.
        numbers = datasets.Dataset.from_dict({"row": run.order})
        super().__init__(model, args, train_dataset=numbers, processing_class=run.tokenizer, peft_config=adapter)
        self.run = run
        self.collate = self.data_collator
        self.data_collator = self._look_up

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Do nothing. At each checkpoint, TRL would overwrite any README.md in the run's folder."""

    def _look_up(self, numbers: list[dict[str, int]]) -> dict[str, Any]:
        """Return the batch of the rows that have these numbers."""
        rows = [self.run.rows[entry["row"]] for entry in numbers]
        batch = self.collate(rows)
        if self.run.config.packing and not self.args.padding_free:
            # TRL gives packed rows no mask, and would count their padding as tokens, also in the routers' loss.
            lengths = torch.tensor([len(row["input_ids"]) for row in rows])
            batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
        return batch

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Under HSDP, all-reduce between the replicas only in a step's last pass. Every pass reduce-scatters."""
        if self.run.config.layout.is_hybrid:
            model.set_requires_all_reduce(self.accelerator.sync_gradients)
        return super().training_step(model, *args, **kwargs)

    def log(self, logs: dict[str, float], *others: Any) -> None:
        if "loss" in logs and self.args.fp16 and self.accelerator.optimizer_step_was_skipped:
            logs["grad_norm"] = math.inf  # DeepSpeed would repeat the last step's norm, or give none
        super().log(logs, *others)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Compute the mean loss over all tokens. The Trainer would average the batches' means, and repeat some rows."""
        self.model_wrapped.eval()
        metrics = {"eval_loss": self.run.evaluate(self.state.global_step, self._summed_loss)}
        sharding.reshard(self.model)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _summed_loss(self, rows: list[Row]) -> torch.Tensor:
        batch = send_to_device(self.collate(rows), self.args.device)
        log_probs = self.model_wrapped(**batch, fused_lm_head=True, use_cache=False).log_probs  # 0 without loss
        return -log_probs.double().sum()


class SplitTrainer(RunTrainer):
    """The trainer for tensor parallelism.

    Private API: the Trainer cannot resume a model that was split as it loaded, so we replace its saving and loading.
    """

    def save_model(self, *_: Any, **__: Any) -> None:
        """Do nothing, because the weights are saved together with the optimizer's state."""

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """Do nothing, because the weights are loaded together with the optimizer's state."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        split_checkpoints.save(Path(output_dir), *self._checkpointed)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            split_checkpoints.load(Path(checkpoint), *self._checkpointed)

    @property
    def _checkpointed(self) -> tuple[Any, Any, Any]:
        wrapper: Any = self.optimizer  # accelerate's wrapper of the optimizer
        return self.model, wrapper.optimizer, self.lr_scheduler


class StepCallback(TrainerCallback):
    """Tells the run about each step, and asks the Trainer for the validations and checkpoints that are due."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self.run = run
        self.trainer = trainer
        self.model = trainer.model
        self.has_stepped = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run.evaluates_after(state.global_step):  # a pre-empted run may have had no time for this
            self.trainer.evaluate()
        self.run.begin_steps()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        """End the step. The Trainer logs a step first, then evaluates, and then saves."""
        if "loss" in logs:
            self.run.end_step(state.global_step, logs["loss"], logs["grad_norm"], logs["num_tokens"])
            self.has_stepped = True
            self._ask_for_what_is_due(state.global_step, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.has_stepped:
            self._ask_for_what_is_due(state.global_step, control)

    def _ask_for_what_is_due(self, steps_done: int, control: Any) -> None:
        control.should_evaluate = self.run.evaluates_after(steps_done)
        control.should_save = not control.should_evaluate and self.run.saves_after(steps_done)
        if control.should_save:
            self.run.before_saving(steps_done, self.model)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if is_main_process() and hasattr(self.model, "peft_config"):  # a sharded checkpoint has only the weights
            self.model.active_peft_config.save_pretrained(self.run.checkpoint_path(state.global_step))
        self.run.seal_checkpoint(state.global_step)


class InspectionCallback(TrainerCallback):
    """Counts what this rank holds once the model is wrapped, and on gloo records the first step's collectives."""

    def __init__(
        self, model: Any, config: TrlConfig, unsharded: sharding.ParamCounts, checksums: packed_codes.Checksums
    ) -> None:
        self.model = model
        self.config = config
        self.checksums = checksums
        self.unsharded = self.sharded = unsharded
        self.first_step: Recording | None = None
        self.until_first_step_ends = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.sharded = sharding.count_params(self.model)
        self.checksums.compare_at_first_use()
        layout = self.config.layout
        if (layout.shards_weights and layout.shards > 1) or layout.tp_size > 1:
            self._require_sharding()
        if dist.is_initialized() and args.device.type == "cpu":
            self.first_step = self.until_first_step_ends.enter_context(record())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.until_first_step_ends.close()

    def _require_sharding(self) -> None:
        if self.sharded.local >= self.unsharded.total:
            raise UserError(
                f"The config asks for {self.config.strategy}, but this rank holds all "
                f"{self.unsharded.total:,} parameters: nothing is sharded."
            )
