"""Turn a run's config into TRL's settings, to suit the device and the launch."""

from __future__ import annotations

import os

import torch
from trl import SFTConfig

from labkit import machine, rules
from labkit.configs import layouts
from labkit.errors import UserError
from labkit.finetune.models import loading
from labkit.finetune.parallel import packed_codes, sharding, tensor_parallel
from labkit.finetune.training.trl_config import TrlConfig
from labkit.finetune.training.trl_model import weight_dtype
from labkit.kernel_support import has_bf16
from labkit.ranks import launcher

_LORA_SETTINGS_UNDER_TP = {"lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "layers_to_transform"}
_OPTIMIZERS = {"adamw": "adamw_torch", "adamw-fused": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "sgd": "sgd"}


def resolve(config: TrlConfig) -> TrlConfig:
    """Fill in the options that are None, and refuse what this machine or this launch cannot do."""
    config = config.but(precision=_precision(config), checkpointing=_checkpointing(config))
    if config.layout.engine == "fsdp1" and not machine.card_count():
        raise UserError(
            "accelerate runs FSDP1 only on GPUs: set fsdp_version to 2, or see it on CPUs with `labkit measure`."
        )
    if config.layout.tp_size > 1 and (unsplit := sorted(config.lora_settings.keys() - _LORA_SETTINGS_UNDER_TP)):
        raise UserError(f"Under tensor parallelism, an adapter cannot take the setting {unsplit[0]}: use fsdp2.yaml.")
    return config.but(quant_storage=_quant_storage(config))


def _precision(config: TrlConfig) -> str:
    if config.precision == "bf16" and config.layout.uses_deepspeed:
        return "mixed"  # DeepSpeed always keeps a master copy
    deepspeed = layouts.deepspeed_of_this_launch() if config.layout.uses_deepspeed else {}
    launched_with = layouts.precision_of(os.environ.get("ACCELERATE_MIXED_PRECISION"), deepspeed, _precision_of_card())
    if launched_with not in rules.PRECISION.choices:
        raise UserError(
            f"The config asks for {launched_with}, and labkit.sft trains in bf16, fp16 or fp32: "
            "set mixed_precision to bf16, fp16 or 'no'."
        )
    return config.precision or launched_with


def _precision_of_card() -> str:
    card = machine.capability()
    if card is None:
        return "fp32"
    return "mixed" if has_bf16(card) else "fp16"


def _checkpointing(config: TrlConfig) -> bool:
    if launcher.flag("FSDP_ACTIVATION_CHECKPOINTING"):
        # FSDP then checkpoints the layers, and TRL raises an error if the model does so too.
        # Under tensor parallelism accelerate's FSDP is off, so there the model must do it.
        return config.layout.tp_size > 1
    if config.checkpointing is None:
        return torch.cuda.is_available()
    return config.checkpointing


def _quant_storage(config: TrlConfig) -> str | None:
    """Return the type of the tensors that hold NF4's packed weights. parallel/packed_codes.py says why it matters."""
    asked = config.quant_storage
    layout = config.layout
    traits = loading.traits_of(config.model)
    if config.method != "qlora" and not (traits and traits.packed_as):
        if asked:
            raise UserError("--quant-storage applies only to --variant qlora.")
        return None
    like_the_others = weight_dtype(config)
    if layout.engine == "fsdp2":
        return "uint8" if packed_codes.FSDP2_SHARDS_INTEGERS else like_the_others
    if asked in (None, like_the_others) or layout.engine == "ddp":
        return asked or like_the_others
    if asked == "uint8" and not layout.shards_weights:
        return asked
    raise UserError(
        f"{layout.name} can store packed weights only as {like_the_others}, the type of the other weights. "
        f"As {asked} they would be changed: leave --quant-storage out."
    )


def sft_config(config: TrlConfig) -> SFTConfig:
    """Return TRL's settings. Making them also starts the process group.

    The caller must still set `output_dir`, `max_steps` and `padding_free`.
    """
    on_gpu = torch.cuda.is_available()
    layout = config.layout
    # The launcher's variable overrides the `bf16` setting below, so the two must agree.
    os.environ["ACCELERATE_MIXED_PRECISION"] = {"mixed": "bf16", "fp16": "fp16"}.get(str(config.precision), "no")
    if layout.uses_deepspeed and not on_gpu:
        sharding.prepare_deepspeed_for_cpu()
    if layout.tp_size > 1:
        tensor_parallel.keep_accelerate_from_sharding()
    ours = {
        "output_dir": ".",
        "use_cpu": not on_gpu,  # without it, CPU ranks silently train separate models
        "bf16": config.precision == "mixed",
        "fp16": config.precision == "fp16",
        "activation_checkpointing": config.checkpointing,
        "per_device_train_batch_size": config.batch,
        "gradient_accumulation_steps": config.grad_accum,
        # Between syncs, FSDP would keep every gradient at full size.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": layout.uses_fsdp}},
        "learning_rate": config.peak_learning_rate,
        "warmup_steps": config.warmup_steps,
        "optim": _OPTIMIZERS[config.optimizer],
        "optim_args": "momentum=0.9" if config.optimizer == "sgd" else None,
        "router_aux_loss_coef": config.router_aux_loss,
        # The run has tokenized, cut, packed and shuffled the rows already, the same way for both loops.
        "max_length": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "remove_unused_columns": False,
        "train_sampling_strategy": "sequential",
        "ddp_timeout": launcher.TIMEOUT_SECONDS,
        "pad_to_multiple_of": "auto" if on_gpu else None,  # TRL pads to 128 tokens, which a CPU pays for in full
        "seed": config.seed,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": on_gpu,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # it would report a diverged step as the running average
        "save_strategy": "no",  # a callback asks for each save
        "report_to": list(config.report_to),
        "disable_tqdm": True,
        "log_level_replica": "error",
    }
    try:
        settings = SFTConfig(**ours | config.trainer_settings)
    except (ValueError, TypeError, ImportError) as error:
        if not config.settings:
            raise
        raise UserError(f"SFTConfig refuses the settings {config.trainer_settings}: {error}") from None
    if settings.world_size != layout.world_size:
        raise UserError(f"{layout.world_size} processes were launched, but the trainer sees {settings.world_size}.")
    if (layout.uses_fsdp or layout.tp_size > 1) and not on_gpu:
        sharding.allow_fsdp_on_cpu(settings)
    return settings
