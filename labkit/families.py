"""All that labkit knows about each family of models. To support a new family, describe it here.

A family is a `model_type` of transformers. The planner counts a family's weights from its description, and tests
compare that count with transformers' own model. For a family with no `layer_class`, transformers builds the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Config = dict[str, Any]  # the contents of a config.json


@dataclass(frozen=True, kw_only=True)
class Experts:
    """How a mixture of experts is built."""

    width_key: str = "intermediate_size"  # the config's key for the inner width of one expert
    is_in_layer: Callable[[Config, int], bool] = lambda config, index: True  # the other layers have a plain MLP
    shared_width: Callable[[Config], int] | None = None  # of a shared expert, which every token passes through
    has_shared_gate: bool = False  # a learned gate scales the shared expert's output
    has_biases: bool = False  # in the experts and in the router
    activation_tensors: int = 1  # how many tensors of the inner width the activation keeps for backward


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults describe Llama's layer: attention and a gated MLP, each with a norm before it."""

    name: str  # as people write it
    layer_class: str = ""  # transformers' class for one layer
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' values for keys that configs leave out
    text_type: str = ""  # if set, the model is a SigLIP vision tower and a text model of this `model_type`

    # The weights
    experts: Experts | None = None
    bias_keys: tuple[str, ...] = ("attention_bias",)  # the config's switches for biases that the model obeys
    always_has_qkv_bias: bool = False
    has_joined_projections: bool = False  # one qkv_proj, and one gate_up_proj
    has_latent_attention: bool = False  # keys and values pass through a narrow matrix
    has_attention_sinks: bool = False
    qk_norm: Literal["none", "shared by heads", "for each head"] = "none"  # the weight of a norm on queries and keys
    has_norms_after_blocks: bool = False  # attention and the MLP are each followed by a second norm
    checkpoint_names: Mapping[str, str] = field(default_factory=dict)  # a module's name: its name in files on the Hub

    # The activations
    has_fp32_norms: bool = False  # the norms multiply by their weight before they leave fp32
    bytes_per_score: int = 0  # kept for backward, where attention cannot use SDPA and so holds all its scores
    backward_bytes_per_score: int = 0  # what backward adds to those, at its busiest
    has_alibi: bool = False  # a bias for distance is added to every score, which rules out FlashAttention

    # What labkit's trainers can do with it. Tests compare each such run with one process.
    trains_with_tensor_parallelism: bool = False  # in labkit.sft
    trains_with_expert_parallelism: bool = False  # in labkit.expert_sft

    # How far to trust its plans
    has_published_peaks: bool = False

    @property
    def is_counted(self) -> bool:
        """Return whether the planner counts this family's weights itself, without torch."""
        return bool(self.layer_class)


def expert_count(config: Config) -> int:
    """Return the routed experts in one layer. Raises KeyError if the config does not say."""
    for key in ("num_local_experts", "num_experts"):
        if key in config:
            return config[key]
    return config["n_routed_experts"]


def _at_each_sparse_step(config: Config, index: int) -> bool:
    if index in (config.get("mlp_only_layers") or ()):
        return False
    return (index + 1) % config.get("decoder_sparse_step", 1) == 0 and expert_count(config) > 0


_KV_HEADS_AS_HEADS = {"num_key_value_heads": None}
_WINDOW_OFF = {"use_sliding_window": False}  # Qwen's configs name a window even where the model uses none
_GEMMA_SIZES = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}
_GEMMA = Family(name="Gemma", has_norms_after_blocks=True, has_fp32_norms=True)
_DEEPSEEK = Family(
    name="DeepSeek",
    defaults={"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 1536},
    has_latent_attention=True,
    experts=Experts(
        width_key="moe_intermediate_size",
        is_in_layer=lambda config, index: index >= config["first_k_dense_replace"],
        shared_width=lambda config: config["moe_intermediate_size"] * config["n_shared_experts"],
    ),
)

FAMILIES = {
    "llama": Family(
        name="Llama",
        layer_class="LlamaDecoderLayer",
        defaults=_KV_HEADS_AS_HEADS,
        bias_keys=("attention_bias", "mlp_bias"),
        trains_with_tensor_parallelism=True,
        has_published_peaks=True,
    ),
    "mistral": Family(
        name="Mistral",
        layer_class="MistralDecoderLayer",
        defaults={"sliding_window": 4096},
        bias_keys=(),
        trains_with_tensor_parallelism=True,
        has_published_peaks=True,
    ),
    "mixtral": Family(
        name="Mixtral",
        layer_class="MixtralDecoderLayer",
        experts=Experts(),
        bias_keys=(),
        checkpoint_names={"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
        trains_with_expert_parallelism=True,
        has_published_peaks=True,
    ),
    "qwen2": Family(
        name="Qwen2",
        layer_class="Qwen2DecoderLayer",
        defaults=_WINDOW_OFF,
        bias_keys=(),
        always_has_qkv_bias=True,
        trains_with_tensor_parallelism=True,
    ),
    "qwen2_moe": Family(
        name="Qwen2-MoE",
        layer_class="Qwen2MoeDecoderLayer",
        defaults={**_WINDOW_OFF, "qkv_bias": True},
        experts=Experts(
            width_key="moe_intermediate_size",
            is_in_layer=_at_each_sparse_step,
            shared_width=lambda config: config["shared_expert_intermediate_size"],
            has_shared_gate=True,
        ),
        bias_keys=("qkv_bias",),
    ),
    "qwen3": Family(
        name="Qwen3",
        layer_class="Qwen3DecoderLayer",
        defaults={**_WINDOW_OFF, "head_dim": 128},
        qk_norm="shared by heads",
        trains_with_tensor_parallelism=True,
    ),
    "qwen3_moe": Family(
        name="Qwen3-MoE",
        layer_class="Qwen3MoeDecoderLayer",
        defaults=_WINDOW_OFF,
        experts=Experts(width_key="moe_intermediate_size", is_in_layer=_at_each_sparse_step),
        qk_norm="shared by heads",
        trains_with_expert_parallelism=True,
    ),
    "olmoe": Family(
        name="OLMoE",
        layer_class="OlmoeDecoderLayer",
        defaults=_KV_HEADS_AS_HEADS,
        experts=Experts(),
        qk_norm="for each head",
    ),
    "granitemoe": Family(
        name="Granite-MoE", layer_class="GraniteMoeDecoderLayer", defaults=_KV_HEADS_AS_HEADS, experts=Experts()
    ),
    "phi3": Family(
        name="Phi-3",
        layer_class="Phi3DecoderLayer",
        defaults=_KV_HEADS_AS_HEADS,
        bias_keys=(),
        has_joined_projections=True,
    ),
    "gemma2": replace(
        _GEMMA,
        layer_class="Gemma2DecoderLayer",
        defaults={**_GEMMA_SIZES, "final_logit_softcapping": 30.0},
        bytes_per_score=2 + 4 + 2,  # the tanh that caps the scores, an fp32 softmax, and its 16-bit copy
        backward_bytes_per_score=4 + 4 - 2,  # the gradients on both sides of the softmax, once that copy is freed
    ),
    "gemma3_text": replace(
        _GEMMA,
        layer_class="Gemma3DecoderLayer",
        defaults={**_GEMMA_SIZES, "vocab_size": 262_208},
        qk_norm="shared by heads",
    ),
    "gemma3": replace(_GEMMA, layer_class="Gemma3DecoderLayer", text_type="gemma3_text"),
    "gpt_oss": Family(
        name="gpt-oss",
        layer_class="GptOssDecoderLayer",
        defaults={"head_dim": 64, "attention_bias": True},
        # Its activation keeps the clamped gate, the gate's sigmoid, their product, and the clamped up plus one.
        experts=Experts(has_biases=True, activation_tensors=4),
        has_attention_sinks=True,
        has_fp32_norms=True,
        bytes_per_score=2,  # the softmax, since SDPA cannot add sinks
        backward_bytes_per_score=2 + 2,  # the gradients on both sides of the softmax
    ),
    "deepseek_v2": replace(_DEEPSEEK, layer_class="DeepseekV2DecoderLayer", bias_keys=("attention_bias", "mlp_bias")),
    "deepseek_v3": replace(_DEEPSEEK, layer_class="DeepseekV3DecoderLayer"),
    # transformers builds these. Their descriptions hold only what the built model does not show.
    "gemma3n": _GEMMA,
    "gemma3n_text": _GEMMA,
    "gemma4": _GEMMA,
    "gemma4_text": _GEMMA,
    "gemma4_unified": _GEMMA,
    "gemma4_unified_text": _GEMMA,
    "mpt": Family(name="MPT", has_alibi=True),
    "bloom": Family(name="BLOOM", has_alibi=True),
}


def of(model_type: str) -> Family:
    """Return the description of a `model_type`, or a blank one if it has none."""
    return FAMILIES.get(model_type) or Family(name=model_type)


def standard_name(stored_name: str) -> str:
    """Return transformers' name for a module that a family's checkpoints name otherwise, such as gate_proj for w1."""
    for family in FAMILIES.values():
        for standard, stored in family.checkpoint_names.items():
            if stored == stored_name:
                return standard
    return stored_name
