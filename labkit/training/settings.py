"""Choose precision, attention and checkpointing to suit the device and the launch config."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import transformers
from trl import SFTConfig

from labkit.errors import UserError
from labkit.training import launch, libraries
from labkit.training.options import learning_rate

_OPTIMIZERS = {"adamw": "adamw_torch", "adamw-fused": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "sgd": "sgd"}


def resolve(options: argparse.Namespace) -> None:
    """Fill in the options that were left open, and refuse the combinations that cannot work."""
    on_gpu, strategy = torch.cuda.is_available(), launch.strategy()
    best = "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "no"
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", best)
    if strategy.startswith("zero") and "bf16" in (config := launch.deepspeed_config()):
        asked = {"auto": best, True: "bf16", False: "no"}.get(config["bf16"].get("enabled"), "no")
    if asked not in ("no", "bf16"):
        raise UserError(
            f"The config asks for {asked}, and labkit.sft trains in bf16 or fp32: set mixed_precision to bf16 or 'no'."
        )
    options.precision = options.precision or ("mixed" if asked == "bf16" else "fp32")
    if options.precision == "bf16" and strategy.startswith("zero"):
        options.precision = "mixed"  # DeepSpeed always keeps a master copy
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if options.precision == "mixed" else "no"
    if launch.flag("FSDP_ACTIVATION_CHECKPOINTING"):
        options.checkpointing = False  # FSDP does it, and both together raise
    elif options.checkpointing is None:
        options.checkpointing = on_gpu
    options.learning_rate = learning_rate(options)
    if strategy == "fsdp1" and not on_gpu:
        raise UserError(
            "accelerate runs FSDP1 only on GPUs: set fsdp_version to 2, or see it on CPUs with `labkit measure`."
        )
    if options.optimizer == "adamw-8bit" and strategy not in ("single", "ddp"):
        raise UserError("8-bit AdamW cannot update sharded weights: use DDP, or another --optimizer.")
    if options.variant == "qlora":
        _resolve_storage(options, strategy)
    elif options.quant_storage:
        raise UserError("--quant-storage applies only to --variant qlora.")


def _resolve_storage(options: argparse.Namespace, strategy: str) -> None:
    shards = weight_type(options)
    options.quant_storage = options.quant_storage or shards
    if options.quant_storage == shards or launch.shard_size() == 1:
        return
    if options.quant_storage != "uint8" or strategy not in ("fsdp2", "hsdp"):
        raise UserError(
            f"{strategy} shards packed weights only as {shards}, the type of the other weights, not as {options.quant_storage}: leave --quant-storage out."
        )


def weight_type(options: argparse.Namespace) -> str:
    trained_in_fp32 = (
        options.precision == "mixed" and options.variant == "full" and not launch.strategy().startswith("zero")
    )
    return "float32" if options.precision == "fp32" or trained_in_fp32 else "bfloat16"


def model_options(options: argparse.Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {"dtype": weight_type(options), "trust_remote_code": options.trust_remote_code}
    if torch.cuda.is_available() and options.precision != "fp32" and transformers.utils.is_flash_attn_2_available():
        found["attn_implementation"] = "flash_attention_2"  # else transformers picks SDPA where the model allows it
    if options.variant == "qlora":
        found["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=found["dtype"],
            bnb_4bit_quant_storage=options.quant_storage,
        )
    return found


def trainer_config(options: argparse.Namespace, steps: int) -> SFTConfig:
    """Making it also starts the process group."""
    on_gpu, strategy = torch.cuda.is_available(), launch.strategy()
    if strategy.startswith("zero") and not on_gpu:
        libraries.prepare_deepspeed_for_cpu()
    config = SFTConfig(
        output_dir=".",
        use_cpu=not on_gpu,  # without it, CPU ranks silently train separate models
        bf16=options.precision == "mixed",
        activation_checkpointing=options.checkpointing,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.grad_accum,
        # Between syncs, FSDP would keep every gradient whole.
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": "sdp" in strategy}},
        max_steps=steps,
        learning_rate=options.learning_rate,
        warmup_steps=options.warmup_steps,
        optim=_OPTIMIZERS[options.optimizer],
        optim_args="momentum=0.9" if options.optimizer == "sgd" else None,
        router_aux_loss_coef=options.router_aux_loss,
        max_length=None,
        padding_free=options.packing,
        pad_to_multiple_of="auto" if on_gpu else None,  # TRL pads to 128 tokens, which a CPU pays for in full
        dataset_kwargs={"skip_prepare_dataset": True},
        train_sampling_strategy="sequential",  # `batches.order` has shuffled
        seed=options.seed,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=on_gpu,
        logging_steps=1,
        logging_nan_inf_filter=False,  # it would report a diverged step as the running average
        save_strategy="no",  # `Checkpoints` asks for each save
        report_to=options.report_to,
        disable_tqdm=True,
        log_level_replica="error",
    )
    if config.world_size != launch.world_size():
        raise UserError(f"{launch.world_size()} processes were launched, but the trainer sees {config.world_size}.")
    if "sdp" in strategy and not on_gpu:
        libraries.allow_fsdp_on_cpu(config)
    return config
