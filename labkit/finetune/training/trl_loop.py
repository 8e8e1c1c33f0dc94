"""Supervised fine-tuning with TRL's SFTTrainer, under DDP, FSDP, DeepSpeed or tensor parallelism."""

from __future__ import annotations

import math
import os
import shutil
from typing import Any

import datasets
import torch
from transformers import PrinterCallback

from labkit.errors import UserError
from labkit.finetune.models import adapters, loading, stopping, tiny
from labkit.finetune.parallel import kernels, output_head, packed_codes, sharding, tensor_parallel
from labkit.finetune.training import (
    folders,
    preflight,
    report,
    trl_engines,
    trl_model,
    trl_settings,
    untrained_tokens,
)
from labkit.finetune.training.loop import Loop
from labkit.finetune.training.run import Run
from labkit.finetune.training.trl_config import TrlConfig
from labkit.finetune.training.trl_trainer import InspectionCallback, RunTrainer, SplitTrainer, StepCallback
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process, print_on_main


class TrlLoop(Loop[TrlConfig]):
    resolve = staticmethod(trl_settings.resolve)

    def __init__(self, config: TrlConfig) -> None:
        super().__init__(config)
        datasets.disable_progress_bars()
        self.settings = trl_settings.sft_config(self.config)

    def load_model(self, run: Run, source: str) -> None:
        config = self.config
        preflight.require_deepspeed_agrees(config, run.steps)
        is_tiny = config.model in tiny.NAMES
        base = run.folder / "base"
        if is_tiny and config.trains_adapter and is_main_process():
            # An adapter is useless without its base, and a tiny model exists nowhere else.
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
        name = loading.lasting_name(str(base) if is_tiny else config.model)
        self.model.name_or_path = self.model.config.name_or_path = name

    def train(self, run: Run) -> report.Outcome:
        config = self.config
        model = self.model
        try:
            trainer = self._make_trainer(run, model)
        except (ValueError, TypeError, ImportError, NotImplementedError) as error:
            if isinstance(error, UserError) or not config.settings:
                raise
            raise UserError(f"The trainer refuses the settings {config.settings}: {error}") from None
        unsharded = sharding.count_params(trainer.model)  # the engine wraps the model only once training begins
        inspection = InspectionCallback(trainer.model, config, unsharded, self.checksums)
        trainer.add_callback(StepCallback(run, trainer))
        trainer.add_callback(inspection)

        run.announce(
            f"{config.model}: training {unsharded.trainable:,} of {unsharded.total:,} parameters on {len(run.rows):,} rows",
            f"{config.strategy}: {config.layout.world_size} rank(s) on {self.settings.device.type}, "
            f"{config.precision} precision, global batch {config.global_batch}",
        )
        if self.trained_tokens:
            names = ", ".join(run.tokenizer.convert_ids_to_tokens(self.trained_tokens))
            print_on_main(f"The model has not learned the tokens {names}, so their rows train beside the adapter.")
        trainer.train(resume_from_checkpoint=str(run.checkpoint.path) if run.checkpoint else None)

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
            print_on_main(
                f"{len(skipped)} of {run.steps} steps overflowed in fp16, so they only lowered the loss scale."
            )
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
            has_unplanned_weights=bool(self.trained_tokens),
        )

    def _make_trainer(self, run: Run, model: Any) -> Any:
        config = self.config
        adapter = None
        if config.trains_adapter:
            adapter = adapters.lora_config(
                model,
                config.method,
                config.lora_rank,
                config.lora_alpha,
                config.lora_targets,
                **config.lora_settings,
            )
            self.trained_tokens = untrained_tokens.add_to(adapter, self.untrained_tokens, run, model)
            output_head.show_bias_of_wrapped_head()
        if config.router_aux_loss and not adapters.fused_experts(model):
            raise UserError(f"--router-aux-loss needs a mixture of experts, and {config.model} is dense.")

        self.settings.output_dir = str(run.folder)
        self.settings.max_steps = run.steps
        self.settings.padding_free = config.packing and trl_model.joins_packed_rows(model)
        os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(run.folder / "tensorboard"))
        make_trainer = SplitTrainer if config.layout.tp_size > 1 else RunTrainer
        trainer = make_trainer(run, model, self.settings, adapter)
        trainer.remove_callback(PrinterCallback)
        trl_engines.adapt(trainer, model, config)
        return trainer

    def _save_final(self, run: Run, trainer: Any) -> str:
        """Save the model so that plain `from_pretrained` loads it. Return a hash of the weights that this rank saw."""
        if self.config.layout.engine == "fsdp1":
            state = trainer.accelerator.get_state_dict(trainer.model)
            fingerprint = ""
        else:
            state, fingerprint = sharding.gather_state_dict(trainer.model, trainable_only=self.config.trains_adapter)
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
            "unchecked_layers": len(self.checksums.hooks),  # those that no step has used, and so compared
            "sharded": all(rank["local_quantized_params"] < quantized_params for rank in ranks),
        }


@torch.no_grad()
def _sample(trainer: Any, input_ids: list[int]) -> dict[str, Any]:
    """Run the model on the sample, and return the report's entry for it."""
    trainer.model_wrapped.eval()
    inputs = torch.tensor([input_ids], device=trainer.args.device)
    logits = trainer.model_wrapped(input_ids=inputs, use_cache=False).logits
    sharding.reshard(trainer.model)
    return report.describe_sample(input_ids, logits)
