"""Supervised fine-tuning: a thin layer on TRL's SFTTrainer."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from transformers import PrinterCallback
from trl import SFTTrainer

from labkit.errors import UserError
from labkit.training import (
    adapters,
    batches,
    callbacks,
    checkpoints,
    launch,
    libraries,
    models,
    preflight,
    reporting,
    runs,
    settings,
    tiny,
    weights,
)
from labkit.training.conversations import Data
from labkit.training.launch import say
from labkit.training.progress import Progress

# A resumed run follows the same curve only if these are as they were.
_IDENTITY = "model variant seed learning_rate warmup_steps max_length packing optimizer precision lora_rank lora_alpha lora_targets quant_storage router_aux_loss"


def train(options: argparse.Namespace, data: Data, folder: Path | None, checkpoint: Path | None) -> None:
    """`folder` and `checkpoint` are given on rank 0, which tells the others."""
    models.quieten()
    datasets.disable_progress_bars()
    preflight.check(options)
    settings.resolve(options)
    strategy, world_size = launch.strategy(), launch.world_size()
    tokenizer = models.load_tokenizer(options.model, trust_remote_code=options.trust_remote_code)
    encoded = batches.prepare(data, tokenizer, options, say)
    global_batch = options.batch * options.grad_accum * world_size
    order = batches.order(len(encoded.rows), global_batch, options.max_steps, options.seed)
    steps = len(order) // global_batch
    identity = {
        "strategy": strategy,
        "world_size": world_size,
        "global_batch": global_batch,
        "max_steps": steps,
        "data_sha256": data.sha256,
    }
    identity |= {name: getattr(options, name) for name in _IDENTITY.split()}
    if checkpoint:
        checkpoints.require_same_run(checkpoint, identity)

    with tempfile.TemporaryDirectory() as scratch:
        source = options.model
        if source in tiny.NAMES:  # so that it is loaded, quantized and sharded exactly as a real one is
            tiny.save(options.model, source := scratch)
            if (
                folder and options.variant != "full"
            ):  # an adapter is useless without its base, and this one is on no hub
                tiny.save(options.model, folder / "base")
        config = settings.trainer_config(options, steps)
        folder, checkpoint = reporting.everyones((folder, checkpoint))[0]
        assert folder is not None
        config.output_dir = str(folder)
        model = models.load_base(source, **settings.model_options(options))
    if source != options.model:
        model.name_or_path = str((folder / "base").resolve())

    trainer = _trainer(model, config, options, tokenizer, datasets.Dataset.from_list(encoded.rows).select(order))
    progress, inspection = Progress(steps), callbacks.Inspection(trainer.model, options)
    for callback in (inspection, callbacks.Reporting(progress), callbacks.Checkpoints(options, identity)):
        trainer.add_callback(callback)
    say(
        f"{options.model}: training {inspection.before['trainable']:,} of {inspection.before['total']:,} parameters on {len(encoded.rows):,} rows"
    )
    say(
        f"{strategy}: {world_size} rank(s) on {config.device.type}, {options.precision} precision, global batch {global_batch}"
    )
    if checkpoint:
        say(f"Resuming from {checkpoint}")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    count = inspection.census
    ranks = reporting.ranks(
        local_params=count["local"], local_bytes=count["local_bytes"], local_quantized_params=count["local_quantized"]
    )
    for rank, fingerprint in zip(ranks, _save(trainer, options, folder), strict=True):
        rank["weights_sha256"] = fingerprint
    sample = _sample(trainer, encoded.rows[0]["input_ids"][:16])
    if launch.leads():
        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        sharded = max(rank["local_quantized_params"] for rank in ranks) < count["quantized"]
        reporting.write(
            folder,
            options,
            data,
            encoded,
            strategy=strategy,
            total_params=count["total"],
            trainable_params=count["trainable"],
            losses=[entry["loss"] for entry in history],
            grad_norms=[entry["grad_norm"] for entry in history],
            tokens_per_second=progress.tokens_per_second(),
            ranks=ranks,
            collective_bytes=inspection.traffic,
            quantization={"storage": options.quant_storage, "quantized_params": count["quantized"], "sharded": sharded}
            if count["quantized"]
            else None,
            attention=model.config._attn_implementation,
            resumed_from=checkpoint and str(checkpoint),
            sample=sample,
            plan=reporting.prediction(model.config.to_dict(), options, encoded, **_planner_options(options, strategy)),
        )
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _trainer(model: Any, config: Any, options: argparse.Namespace, tokenizer: Any, dataset: Any) -> Any:
    adapter = None
    if options.variant != "full":
        targets = [
            name.strip() for name in (options.lora_targets or "").split(",") if name.strip() not in ("", "all-linear")
        ]
        adapter = adapters.lora_config(model, options.variant, options.lora_rank, options.lora_alpha, targets)
    if options.router_aux_loss and not adapters.fused_experts(model):
        raise UserError(f"--router-aux-loss needs a mixture of experts, and {options.model} is dense.")
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter)
    trainer.remove_callback(PrinterCallback)
    if "sdp" in launch.strategy() and not trainer.is_fsdp_enabled:
        raise UserError(
            f"The config asks for {launch.strategy()}, but accelerate has set up {trainer.accelerator.distributed_type.value}."
        )
    if trainer.is_fsdp_enabled and config.device.type == "cpu":
        libraries.unpin_offload(trainer.accelerator)
    if options.variant == "qlora" and launch.strategy() in ("single", "ddp", "fsdp2", "hsdp"):
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:  # TRL casts them to bf16, in which small updates vanish
                parameter.data = parameter.data.float()
    return trainer


def _save(trainer: Any, options: argparse.Namespace, folder: Path) -> list[str]:
    """Write `final` for plain `from_pretrained`, whatever the config says of state dicts. Returns each rank's fingerprint."""
    if launch.strategy() == "fsdp1":
        state, fingerprint = trainer.accelerator.get_state_dict(trainer.model), ""
    else:
        state, fingerprint = weights.gather(trainer.model, trainable_only=options.variant != "full")
    if launch.leads():
        with runs.final_folder(folder) as draft:
            trainer.accelerator.unwrap_model(trainer.model).save_pretrained(draft, state_dict=state)
            trainer.processing_class.save_pretrained(draft)
    return reporting.everyones(fingerprint)


def _sample(trainer: Any, input_ids: list[int]) -> dict[str, Any]:
    """Some logits of the trained model as it stands on the ranks, to hold a reloaded copy against."""
    trainer.model_wrapped.eval()
    with torch.no_grad():
        logits = trainer.model_wrapped(
            input_ids=torch.tensor([input_ids], device=trainer.args.device), use_cache=False
        ).logits
    return {"input_ids": input_ids, "last_logits": logits[0, -1, :32].float().tolist()}


def _planner_options(options: argparse.Namespace, strategy: str) -> dict[str, Any]:
    found = {name: getattr(options, name) for name in ("precision", "optimizer", "lora_rank", "lora_targets")}
    zero = launch.deepspeed_config().get("zero_optimization", {}) if strategy.startswith("zero") else {}
    return found | {
        "method": options.variant,
        "strategy": "ddp" if strategy in ("single", "zero0") else strategy,
        "shard_size": launch.shard_size() if strategy == "hsdp" else None,
        "reshard": os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "") not in ("false", "shard_grad_op"),
        "offload": ("sdp" in strategy and launch.flag("FSDP_OFFLOAD_PARAMS"))
        or zero.get("offload_optimizer", {}).get("device", "none") != "none",
    }
