"""The facts in a model's config.json that decide what can run: its sizes, its context and its quantization."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from labkit import families
from labkit.errors import UserError

# A checkpoint in one of these formats is unpacked as it loads, and then trains like any other.
UNPACKED_ON_LOADING = ("fp8", "mxfp4")


@dataclass(frozen=True)
class Quantization:
    """How a linear layer's weights are packed."""

    method: str  # as `quant_method` in a config.json
    bits: int  # in the code of one weight
    scale_bits: Fraction  # one weight's share of the bits in its block's scale

    def __str__(self) -> str:
        return self.method if self.bits == 16 else f"{self.bits}-bit {self.method}"

    @property
    def is_qloras(self) -> bool:
        """Return whether this is the format that QLoRA uses: bitsandbytes' 4 bits."""
        return (self.method, self.bits) == (NF4.method, NF4.bits)


NF4 = Quantization("bitsandbytes", 4, Fraction(127, 1000))  # with double quantization (Dettmers et al., 2023)


@dataclass(frozen=True)
class ModelTraits:
    """What the rules need to know of a model."""

    model_type: str = ""  # empty for a bare size
    experts: int = 0
    stored_as: Quantization | None = None
    sliding_window: int | None = None
    activation: str = "silu"
    context: int | None = None  # the longest sequence that it was made for
    heads: int | None = None
    kv_heads: int | None = None
    layers: int | None = None
    tied_vocabulary: int | None = None  # the vocabulary's size, if the head and the embedding share one weight

    @classmethod
    def of(cls, config: dict[str, Any]) -> ModelTraits:
        """Read the traits from the contents of a config.json."""
        heads = _count(config, "num_attention_heads", "n_head", "n_heads")
        return cls(
            model_type=config["model_type"],
            experts=_count(config, "num_local_experts", "num_experts", "n_routed_experts") or 0,
            stored_as=_quantization_of(config),
            sliding_window=_window_of(config),
            activation=str(config.get("hidden_act", "silu")),
            context=_context_of(config),
            heads=heads,
            kv_heads=_count(config, "num_key_value_heads") or heads,
            layers=_count(config, "num_hidden_layers", "n_layer", "n_layers"),
            tied_vocabulary=_count(config, "vocab_size") if config.get("tie_word_embeddings") else None,
        )

    @property
    def family(self) -> families.Family:
        return families.of(self.model_type)

    @property
    def packed_as(self) -> Quantization | None:
        """Return the checkpoint's quantization if the weights stay quantized while the model runs, or else None."""
        if self.stored_as is None or self.stored_as.method in UNPACKED_ON_LOADING:
            return None
        return self.stored_as


def _count(config: dict[str, Any], *keys: str) -> int | None:
    """Return the whole number under the first of these keys that has one. Families name the same size differently."""
    for key in keys:
        if re.fullmatch(r"\d{1,20}(\.0)?", str(config.get(key))):  # people also write "4" and 4.0
            return int(float(config[key]))
    return None


def _window_of(config: dict[str, Any]) -> int | None:
    """Return how many tokens a sliding window spans, or None if every layer attends to the whole sequence."""
    family = families.of(config["model_type"])
    if isinstance(config.get("text_config"), dict):
        family = families.of(family.text_type)
        config = config["text_config"]
    with_defaults = {**family.defaults, **config}
    if not with_defaults.get("use_sliding_window", True):
        return None
    return _count(with_defaults, "sliding_window") or None


def _context_of(config: dict[str, Any]) -> int | None:
    """Return the longest sequence. YaRN and dynamic RoPE scaling multiply the length that the config names."""
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    positions = _count(config, "max_position_embeddings", "n_positions", "max_seq_len")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not positions or not isinstance(rope, dict):
        return positions
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "dynamic"):
        return positions
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or not 1 <= factor <= 10**6:
        return positions
    unscaled = _count(rope, "original_max_position_embeddings") or positions
    return max(positions, int(factor * unscaled))


def _quantization_of(config: dict[str, Any]) -> Quantization | None:
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise UserError("The model's quantization_config must be a section of settings.")
    method = str(settings.get("quant_method", "bitsandbytes")).lower()  # the oldest files do not name it
    if method == "bitsandbytes":
        if not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
            return Quantization(method, 8, Fraction(0))  # one scale for each row
        if settings.get("bnb_4bit_use_double_quant"):
            return NF4
        return Quantization(method, 4, Fraction(32, 64))
    bits = _stated_bits(settings) or {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4, "awq": 4}.get(method, 16)
    if not 1 <= bits <= 16:
        bits = 16  # the file makes no sense, so count no saving
    group = _count(settings, "group_size", "q_group_size") or 128
    return Quantization(method, bits, Fraction(16 + bits, group))  # a 16-bit scale and a zero point


def _stated_bits(settings: dict[str, Any]) -> int | None:
    """Return the bits of a weight's code. Some methods state them in a section of their settings."""
    if bits := _count(settings, "bits", "w_bit", "num_bits", "nbits"):
        return bits
    for name, section in settings.items():
        if isinstance(section, dict) and "activations" not in name and (bits := _stated_bits(section)):
            return bits
    return None
