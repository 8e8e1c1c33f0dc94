"""Mend or refuse the cases in which TRL's trainer would go wrong under one way of sharding."""

from __future__ import annotations

from typing import Any

from labkit.errors import UserError
from labkit.finetune.parallel import output_head, sharded_loading, sharding, tensor_parallel
from labkit.finetune.training import (
    trl_model,
)
from labkit.finetune.training.trl_config import TrlConfig


def adapt(trainer: Any, model: Any, config: TrlConfig) -> None:
    """Prepare a new trainer for the run's engine. `model` is the model as it was loaded, without PEFT's wrapper."""
    if config.layout.tp_size > 1:
        _adapt_to_tensor_parallelism(model, config)
        return
    if config.layout.uses_fsdp:
        _adapt_to_fsdp(trainer, model, config)

    device = trainer.args.device
    if config.precision == "fp16" and device.type == "cpu" and not config.layout.uses_deepspeed:
        sharding.scale_loss_on_cpu(trainer.accelerator)
    # TRL casts QLoRA's adapters to bf16, in which small updates vanish, and a loss scaler refuses fp16 weights.
    # So the trained weights become fp32, except under FSDP1 and DeepSpeed, which need one type for all weights.
    if (config.quant_storage or config.precision == "fp16") and config.layout.engine in ("ddp", "fsdp2"):
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    if trl_model.is_sharded_from_host(config):
        sharded_loading.match_main(trainer.model, device)


def _adapt_to_tensor_parallelism(model: Any, config: TrlConfig) -> None:
    if config.trains_adapter and _trains_its_head(model):
        raise UserError(
            "Under tensor parallelism, the output head cannot train beside an adapter: "
            "leave the head out of the adapter's settings."
        )
    if config.trains_adapter and config.layout.uses_fsdp:
        tensor_parallel.average_split_adapters(model)


def _adapt_to_fsdp(trainer: Any, model: Any, config: TrlConfig) -> None:
    if not trainer.is_fsdp_enabled:
        in_effect = trainer.accelerator.distributed_type.value
        raise UserError(f"The config asks for {config.layout.name}, but accelerate has set up {in_effect}.")
    if config.layout.engine == "fsdp2":
        output_head.gather_for_fused_loss(model)
        output_head.keep_ties(trainer.accelerator, trainer.model)
    elif config.trains_adapter and _trains_its_head(model):
        raise UserError(
            "Under FSDP1, the output head cannot train beside an adapter, because TRL's loss would never gather it: "
            "set fsdp_version to 2, or leave the head out of the adapter's settings."
        )
    if trainer.args.device.type == "cpu":
        sharding.unpin_offload(trainer.accelerator)


def _trains_its_head(model: Any) -> bool:
    """Return whether the output head, or an embedding that is tied to it, has trainable weights."""
    modules = [model.get_output_embeddings()]
    if getattr(model.config, "tie_word_embeddings", False):
        modules.append(model.get_input_embeddings())
    return any(parameter.requires_grad for module in modules for parameter in module.parameters())
