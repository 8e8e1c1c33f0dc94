"""Load the model for TRL's trainer, without ever using more memory than its plan counts."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from labkit import machine, processes
from labkit.finetune.models import loading, quantized
from labkit.finetune.parallel import sharded_loading, tensor_parallel
from labkit.finetune.training.trl_config import TrlConfig
from labkit.kernel_support import has_bf16
from labkit.ranks import launcher


def weight_dtype(config: TrlConfig) -> str:
    """Return the name of the type in which the model's weights are loaded."""
    if config.precision == "fp32":
        return "float32"
    if config.precision in ("mixed", "fp16") and not config.trains_adapter and not config.layout.uses_deepspeed:
        return "float32"  # these are the master weights; DeepSpeed makes its own
    return "float16" if config.precision == "fp16" else "bfloat16"


def is_sharded_from_host(config: TrlConfig) -> bool:
    """Return whether the model is loaded into the host's memory, from where FSDP2 deals it out to the cards."""
    return config.layout.engine == "fsdp2" and config.layout.tp_size == 1


def load(source: str, config: TrlConfig, device: torch.device) -> Any:
    if config.layout.shards_weights:
        processes.give_back_large_blocks()
    traits = loading.traits_of(source)
    came_packed = bool(traits and traits.packed_as)
    options: dict[str, Any] = {"dtype": weight_dtype(config), "trust_remote_code": config.trust_remote_code}
    if _has_flash_kernels(config) and transformers.utils.is_flash_attn_2_available():
        options["attn_implementation"] = "flash_attention_2"  # otherwise transformers picks SDPA if it can
    if config.method == "qlora" and not came_packed:
        options["quantization_config"] = quantized.nf4(weight_dtype(config), config.quant_storage)

    if config.layout.tp_size > 1:
        return tensor_parallel.load(source, config.layout, options, is_mixed=config.precision == "mixed")
    if not is_sharded_from_host(config):
        model = loading.load_base(source, device_map=_device_map(config, device), **options)
    elif launcher.is_main_process() or _every_rank_reads(config):
        model = sharded_loading.load_on_host(source, options, device)
    else:
        return sharded_loading.skeleton(source, options)
    if came_packed:
        quantized.retype_packed(model, getattr(torch, weight_dtype(config)), getattr(torch, str(config.quant_storage)))
    return model


def _every_rank_reads(config: TrlConfig) -> bool:
    needs_real_weights = config.hub_kernels or config.settings.get("use_dora")  # both act on the model as it loads
    return bool(needs_real_weights) or not launcher.flag("FSDP_CPU_RAM_EFFICIENT_LOADING")


def _device_map(config: TrlConfig, device: torch.device) -> dict[str, torch.device] | None:
    """Load straight to the card, so that the ranks keep no copies on the host. ZeRO-3 and FSDP1 place their own."""
    if config.layout.shards_weights:
        return None
    return {"": device}


def _has_flash_kernels(config: TrlConfig) -> bool:
    card = machine.capability()
    return card is not None and has_bf16(card) and config.precision != "fp32"


def attention_in_use(model: Any) -> str:
    """Return the name of the attention that transformers has chosen. Private API: nothing public tells it."""
    return model.config._attn_implementation


def joins_packed_rows(model: Any) -> bool:
    """Return whether a packed batch should become one long row, as FlashAttention and recurrent layers need.

    Under any other attention, one long row would need a mask of [batch * seq_len, batch * seq_len].
    """
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return "flash" in attention_in_use(model) or bool(kinds - {"full_attention", "sliding_attention"})


def keep_attention_lean(model: Any, config: TrlConfig) -> None:
    """Keep SDPA from making a [seq_len, seq_len] tensor, either for a padding mask or for shared keys."""
    is_sdpa = attention_in_use(model) == "sdpa"
    if is_sdpa or config.packing:
        model.get_decoder().register_forward_pre_hook(_without_padding_mask, with_kwargs=True)
    if is_sdpa and machine.card_count() and not _has_flash_kernels(config):
        _repeat_keys_for_each_head()


def _without_padding_mask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Drop the padding mask. Padding stands at the end of a row, and causal attention never looks ahead.

    With that mask, attention would not keep packed examples apart. The routers' loss, outside the decoder, still gets
    it.
    """
    if isinstance(kwargs.get("attention_mask"), torch.Tensor) and kwargs["attention_mask"].dim() == 2:
        kwargs = kwargs | {"attention_mask": None}
    return args, kwargs


def _repeat_keys_for_each_head() -> None:
    """Have transformers copy the shared keys for each head before it calls SDPA.

    Private API: without FlashAttention, the only kernel that lets heads share their keys holds all the scores.
    """
    from transformers.integrations import sdpa_attention

    sdpa_attention.use_gqa_in_sdpa = lambda *_: False
