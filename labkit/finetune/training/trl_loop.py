"""Supervised fine-tuning with TRL's SFTTrainer, under DDP, FSDP, DeepSpeed or tensor parallelism."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from transformers import PrinterCallback, TrainerCallback
from trl import SFTTrainer

from labkit.errors import UserError
from labkit.finetune.data.encoding import Row
from labkit.finetune.models import adapters, loading, stopping, tiny
from labkit.finetune.parallel import kernels, output_head, packed_codes, sharded_loading, sharding, tensor_parallel
from labkit.finetune.training import (
    folders,
    preflight,
    report,
    settings,
    split_checkpoints,
    trl_model,
    trl_settings,
    untrained_tokens,
)
from labkit.finetune.training.config import RunConfig
from labkit.finetune.training.run import Loop, Run
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process, print_on_main
from labkit.ranks.recording import Recording, record


class TrlLoop(Loop):
    resolve = staticmethod(trl_settings.resolve)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        datasets.disable_progress_bars()
        self.settings = trl_settings.sft_config(self.config)

    def load_model(self, run: Run, source: str) -> None:
        config = self.config
        preflight.require_deepspeed_agrees(config, run.steps)
        is_tiny = config.model in tiny.NAMES
        base = run.folder / "base"
        if is_tiny and config.method != "full" and is_main_process():
            # An adapter is useless without its base, and this one is on no hub.
            shutil.copytree(source, base, dirs_exist_ok=True)
        self.model = trl_model.load(source, config, self.settings.device)
        self.loaded_bytes = sharding.bytes_of_real_weights(self.model)
        trl_model.keep_attention_lean(self.model, config)
        kernels.guard_transformers_experts()
        run.require_known_tokens(adapters.full_shape(self.model.get_input_embeddings().weight)[0])
        self.checksums = packed_codes.Checksums(self.model)
        self.untrained_tokens = untrained_tokens.find(run, self.model)
        self.trained_tokens: list[int] = []
        stopping.add_stop_tokens(self.model, run.tokenizer)
        # PEFT writes this name into the adapter's config.
        self.model.name_or_path = self.model.config.name_or_path = loading.lasting_name(
            str(base) if is_tiny else config.model
        )

    def train(self, run: Run) -> report.Outcome:
        config, model = self.config, self.model
        try:
            trainer = self._make_trainer(run, model)
        except (ValueError, TypeError, ImportError, NotImplementedError) as error:
            if isinstance(error, UserError) or not config.settings:
                raise
            raise UserError(f"The trainer refuses the settings {config.settings}: {error}") from None
        unsharded = sharding.count_params(trainer.model)  # the engine wraps the model only once training begins
        inspection = _InspectionCallback(trainer.model, config, unsharded, self.checksums)
        trainer.add_callback(_StepCallback(run, trainer))
        trainer.add_callback(inspection)

        run.announce(
            f"{config.model}: training {unsharded.trainable:,} of {unsharded.total:,} parameters on {len(run.rows):,} rows",
            f"{config.strategy}: {config.layout.world_size} rank(s) on {self.settings.device.type}, "
            f"{config.precision} precision, global batch {config.global_batch}",
        )
        if self.trained_tokens:
            names = ", ".join(run.tokenizer.convert_ids_to_tokens(self.trained_tokens))
            print_on_main(f"The model has not learned the tokens {names}, so their rows train beside the adapter.")
        trainer.train(resume_from_checkpoint=str(run.checkpoint) if run.checkpoint else None)

        held = inspection.sharded
        ranks = report.describe_ranks(
            local_params=held.local,
            local_bytes=held.local_bytes,
            local_quantized_params=held.local_quantized,
            loaded_bytes=self.loaded_bytes,
        )
        sample = _sample(trainer, run.sample_ids)
        run.before_final(trainer.model, sample)
        fingerprints = all_gather_object(self._save_final(run, trainer))
        for rank, fingerprint in zip(ranks, fingerprints, strict=True):
            rank["weights_sha256"] = fingerprint

        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        skipped = [entry["step"] for entry in history if not math.isfinite(entry["grad_norm"])]
        if skipped:
            print_on_main(f"{len(skipped)} of {run.steps} steps overflowed in fp16, and only lowered the loss scale.")
        return report.Outcome(
            total_params=unsharded.total,
            trainable_params=unsharded.trainable,
            losses=[entry["loss"] for entry in history],
            grad_norms=[entry["grad_norm"] for entry in history],
            tokens_per_second=run.progress.tokens_per_second(),
            ranks=ranks,
            sample=sample,
            details={
                "collective_bytes": inspection.first_step.bytes_by_kind() if inspection.first_step else None,
                "quantization": self._describe_quantization(unsharded.quantized, ranks),
                "attention": trl_model.attention_in_use(model),
                "skipped_steps": skipped,
                "trained_tokens": self.trained_tokens,
            },
            model_config=model.config.to_dict(),
            plan_options={
                "method": config.method,
                "lora_rank": config.lora_rank,
                "lora_targets": config.lora_targets,
                "precision": config.precision,
                "optimizer": config.optimizer,
                "packing": config.packing,
            },
        )

    def _make_trainer(self, run: Run, model: Any) -> Any:
        config, layout = self.config, self.config.layout
        adapter = None
        if config.method != "full":
            adapter = adapters.lora_config(
                model,
                config.method,
                config.lora_rank,
                config.lora_alpha,
                config.lora_targets,
                **settings.of_lora(config),
            )
            self.trained_tokens = untrained_tokens.add_to(adapter, self.untrained_tokens, run, model)
            output_head.show_bias_of_wrapped_head()
        if config.router_aux_loss and not adapters.fused_experts(model):
            raise UserError(f"--router-aux-loss needs a mixture of experts, and {config.model} is dense.")

        self.settings.output_dir = str(run.folder)
        self.settings.max_steps = run.steps
        self.settings.padding_free = config.packing and trl_model.joins_packed_rows(model)
        os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(run.folder / "tensorboard"))
        trainer = (_SplitTrainer if layout.tp_size > 1 else _Trainer)(run, model, self.settings, adapter)
        trainer.remove_callback(PrinterCallback)
        if layout.tp_size > 1:
            if adapter and _trains_its_head(model):
                raise UserError("Under tensor parallelism, the output head can have no adapter: leave it out.")
            if adapter and layout.uses_fsdp:
                tensor_parallel.average_split_adapters(model)
            return trainer

        if layout.uses_fsdp and not trainer.is_fsdp_enabled:
            in_effect = trainer.accelerator.distributed_type.value
            raise UserError(f"The config asks for {layout.name}, but accelerate has set up {in_effect}.")
        if layout.engine == "fsdp1" and adapter and _trains_its_head(model):
            raise UserError(
                "Beside an adapter, FSDP1 makes the output head a unit of its own, which TRL's loss never gathers: "
                "set fsdp_version to 2, or leave the head out of the adapter's settings."
            )
        if layout.engine == "fsdp2":
            output_head.gather_for_fused_loss(model)
            output_head.keep_ties(trainer.accelerator, trainer.model)
        if trainer.is_fsdp_enabled and self.settings.device.type == "cpu":
            sharding.unpin_offload(trainer.accelerator)
        if config.precision == "fp16" and self.settings.device.type == "cpu" and not layout.uses_deepspeed:
            sharding.scale_loss_on_cpu(trainer.accelerator)
        # TRL casts QLoRA's adapters to bf16, in which small updates vanish, and a loss scaler takes no fp16 weights.
        # FSDP1 and DeepSpeed need one type for all.
        if (config.quant_storage or config.precision == "fp16") and layout.engine in ("ddp", "fsdp2"):
            for parameter in trainer.model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.float()
        if trl_model.is_sharded_from_host(config):
            sharded_loading.match_main(trainer.model, self.settings.device)
        return trainer

    def _save_final(self, run: Run, trainer: Any) -> str:
        """For plain `from_pretrained`, whatever the config says of state dicts. Returns this rank's fingerprint."""
        if self.config.layout.engine == "fsdp1":
            state = trainer.accelerator.get_state_dict(trainer.model)
            fingerprint = ""
        else:
            state, fingerprint = sharding.gather_state_dict(trainer.model, trainable_only=self.config.method != "full")
        if is_main_process():
            with folders.final_folder(run.folder) as draft:
                model = trainer.accelerator.unwrap_model(trainer.model)
                if self.config.layout.tp_size > 1:
                    tensor_parallel.save_gathered(model, draft, state)
                else:
                    model.save_pretrained(draft, state_dict=state)
                run.describe_final(draft, self.model)
        return fingerprint

    def _describe_quantization(self, quantized_params: int, ranks: list[dict[str, Any]]) -> dict[str, Any] | None:
        if not quantized_params:
            return None
        return {
            "storage": self.config.quant_storage,
            "quantized_params": quantized_params,
            "sharded": all(rank["local_quantized_params"] < quantized_params for rank in ranks),
        }


def _trains_its_head(model: Any) -> bool:
    modules = [model.get_output_embeddings()]
    if getattr(model.config, "tie_word_embeddings", False):
        modules.append(model.get_input_embeddings())
    return any(parameter.requires_grad for module in modules for parameter in module.parameters())


class _Trainer(SFTTrainer):
    """TRL's trainer, on the run's rows and with the run's validation loss."""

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
        """At each checkpoint, TRL would write over any README.md in the run's folder. `final/` has the model's card."""

    def _look_up(self, numbers: list[dict[str, int]]) -> dict[str, Any]:
        rows = [self.run.rows[entry["row"]] for entry in numbers]
        batch = self.collate(rows)
        if self.run.config.packing and not self.args.padding_free:
            # TRL gives packed rows no mask, and would count their padding as tokens, also in the routers' loss.
            lengths = torch.tensor([len(row["input_ids"]) for row in rows])
            batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
        return batch

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """HSDP reduce-scatters in every pass, which keeps gradients sharded, and crosses between replicas once a step."""
        if self.run.config.layout.is_hybrid:
            model.set_requires_all_reduce(self.accelerator.sync_gradients)
        return super().training_step(model, *args, **kwargs)

    def log(self, logs: dict[str, float], *others: Any) -> None:
        if "loss" in logs and self.args.fp16 and self.accelerator.optimizer_step_was_skipped:
            logs["grad_norm"] = math.inf  # DeepSpeed would repeat the last step's, or give none
        super().log(logs, *others)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The Trainer's own is a mean of the batches' means, with some rows repeated to fill the last batch."""
        self.model_wrapped.eval()
        metrics = {"eval_loss": self.run.evaluate(self.state.global_step, self._summed_loss)}
        sharding.reshard(self.model)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _summed_loss(self, rows: list[Row]) -> torch.Tensor:
        batch = send_to_device(self.collate(rows), self.args.device)
        log_probs = self.model_wrapped(**batch, fused_lm_head=True, use_cache=False).log_probs  # 0 where no loss is
        return -log_probs.double().sum()


class _SplitTrainer(_Trainer):
    """Private API: the Trainer cannot resume a model that was split as it loaded, so these replace its own methods."""

    def save_model(self, *_: Any, **__: Any) -> None:
        """A checkpoint's weights are saved with the optimizer's state."""

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """And they are loaded with it."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        split_checkpoints.save(Path(output_dir), *self._checkpointed)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            split_checkpoints.load(Path(checkpoint), *self._checkpointed)

    @property
    def _checkpointed(self) -> tuple[Any, Any, Any]:
        wrapper: Any = self.optimizer  # accelerate's
        return self.model, wrapper.optimizer, self.lr_scheduler


@torch.no_grad()
def _sample(trainer: Any, input_ids: list[int]) -> dict[str, Any]:
    trainer.model_wrapped.eval()
    inputs = torch.tensor([input_ids], device=trainer.args.device)
    logits = trainer.model_wrapped(input_ids=inputs, use_cache=False).logits
    sharding.reshard(trainer.model)
    return report.describe_sample(input_ids, logits)


class _StepCallback(TrainerCallback):
    """Tells the run of each step, and asks for the evaluations and checkpoints that the run wants."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self.run, self.trainer, self.model = run, trainer, trainer.model
        self.has_stepped = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run.evaluates_after(state.global_step):  # it was pre-empted before it could
            self.trainer.evaluate()
        self.run.begin_steps()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        """The Trainer logs a step first, then evaluates, and then saves."""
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


class _InspectionCallback(TrainerCallback):
    """Counts what this rank holds once the model is wrapped, and on gloo records the first step's collectives."""

    def __init__(
        self, model: Any, config: RunConfig, unsharded: sharding.ParamCounts, checksums: packed_codes.Checksums
    ) -> None:
        self.model, self.config, self.checksums = model, config, checksums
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
