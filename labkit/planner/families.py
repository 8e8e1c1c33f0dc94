"""The shapes of the common families, from a config alone. Tests hold each against transformers' own model."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from labkit.planner.shapes import Layer, Matrix, Shape

Config = dict[str, Any]

_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEEPSEEK = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 1536}
# model_type: (the stem of its class names, transformers' defaults for keys that configs often leave out)
FAMILIES: dict[str, tuple[str, Config]] = {
    "llama": ("Llama", {"num_key_value_heads": None}),
    "mistral": ("Mistral", {}),
    "mixtral": ("Mixtral", {}),
    "qwen2": ("Qwen2", {}),
    "qwen2_moe": ("Qwen2Moe", {}),
    "qwen3": ("Qwen3", {"head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", {}),
    "olmoe": ("Olmoe", {"num_key_value_heads": None}),
    "granitemoe": ("GraniteMoe", {"num_key_value_heads": None}),
    "phi3": ("Phi3", {"num_key_value_heads": None}),
    "gemma2": ("Gemma2", {**_GEMMA, "final_logit_softcapping": 30.0}),
    "gemma3_text": ("Gemma3", {**_GEMMA, "vocab_size": 262_208}),
    "gpt_oss": ("GptOss", {"head_dim": 64, "attention_bias": True}),
    "deepseek_v2": ("DeepseekV2", _DEEPSEEK),
    "deepseek_v3": ("DeepseekV3", _DEEPSEEK),
}


class _Attention(NamedTuple):
    matrices: list[Matrix]
    norms: list[int]  # the values that each of its own norms handles for one token
    small_params: int  # biases, and those norms' weights
    width: int  # the queries, keys and values that it keeps for one token
    attended: int  # as in `Layer`
    rotated: int


def shape_of(config: Config, name: str) -> Shape | None:
    """None for another family, or for a config that leaves out a key whose default only transformers knows."""
    try:
        if config["model_type"] == "gemma3":
            return _with_vision_tower(config, name)
        stem, defaults = FAMILIES[config["model_type"]]
        return _shape({**defaults, **config}, name, stem)
    except KeyError:
        return None


def _with_vision_tower(config: Config, name: str) -> Shape | None:
    text = shape_of({"model_type": "gemma3_text", **config["text_config"]}, name)
    if text is None:
        return None
    tower = _siglip(config["vision_config"], text.hidden)
    return dataclasses.replace(text, other_params=text.other_params + tower, idle_params=tower)


def _shape(config: Config, name: str, stem: str) -> Shape:
    kinds = [_is_sparse(config, index) for index in range(config["num_hidden_layers"])]
    layers = tuple((_layer(config, sparse), len(list(run))) for sparse, run in itertools.groupby(kinds))
    return Shape(
        name,
        hidden=config["hidden_size"],
        vocabulary=config["vocab_size"],
        tied=bool(config.get("tie_word_embeddings")),
        layers=layers,
        other_params=config["hidden_size"],  # the final norm
        expert_bias_params=sum(_expert_biases(config, layer.matrices) * count for layer, count in layers),
        fp32_norms=stem.startswith(("Gemma", "GptOss")),
        capped_logits=bool(config.get("final_logit_softcapping")),
        layer_class=f"{stem}DecoderLayer",
    )


def _is_sparse(config: Config, index: int) -> bool:
    """Whether this layer has experts in place of an MLP."""
    family = config["model_type"]
    if family in ("qwen2_moe", "qwen3_moe"):
        if index in (config.get("mlp_only_layers") or ()):
            return False
        return (index + 1) % config.get("decoder_sparse_step", 1) == 0 and _experts(config) > 0
    if family.startswith("deepseek"):
        return index >= config["first_k_dense_replace"]
    return family in ("mixtral", "olmoe", "granitemoe", "gpt_oss")


def _experts(config: Config) -> int:
    for key in ("num_local_experts", "num_experts"):
        if key in config:
            return config[key]
    return config["n_routed_experts"]


def _expert_biases(config: Config, matrices: Iterable[Matrix]) -> int:
    if config["model_type"] != "gpt_oss":
        return 0
    return sum(m.outputs * m.copies for m in matrices if m.role == "expert")


def _layer(config: Config, sparse: bool) -> Layer:
    family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    attention = _latent_attention(config) if family.startswith("deepseek") else _attention(config)
    if sparse:
        feed_forward = _sparse_block(config)
    else:
        feed_forward = _mlp(hidden, config["intermediate_size"], joined=family == "phi3")
    # A norm stands before attention and before the MLP, and in Gemma also after each.
    norms = [hidden] * (4 if family.startswith("gemma") else 2)

    small_params = attention.small_params + sum(norms) + _expert_biases(config, feed_forward)
    if config.get("mlp_bias") and family in ("llama", "deepseek_v2"):
        small_params += sum(matrix.outputs for matrix in feed_forward if matrix.role == "mlp")
    if family == "gpt_oss":
        small_params += heads + _experts(config)  # attention sinks, and the router's bias

    # SDPA can neither cap scores nor add sinks. Gemma 2 keeps the tanh, an fp32 softmax and its cast; gpt-oss a softmax.
    bytes_per_score = {"gemma2": 2 + 4 + 2, "gpt_oss": 2}.get(family, 0)
    return Layer(
        matrices=(*attention.matrices, *feed_forward),
        norms=tuple(norms),
        head_norms=tuple(attention.norms),
        other_params=small_params,
        attention_width=attention.width,
        top_k=config["num_experts_per_tok"] if sparse else 0,
        score_bytes=heads * bytes_per_score,
        attended=attention.attended,
        rotated=attention.rotated,
    )


def _attention(config: Config) -> _Attention:
    family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q = heads * head_dim  # the width of the queries
    kv = (config["num_key_value_heads"] or heads) * head_dim  # of the keys, and of the values

    opening = {"qkv_proj": q + 2 * kv} if family == "phi3" else {"q_proj": q, "k_proj": kv, "v_proj": kv}
    matrices = [Matrix(name, hidden, outputs, "attention") for name, outputs in opening.items()]
    matrices.append(Matrix("o_proj", q, hidden, "attention", closes=True))

    biases = 0
    if family in ("qwen2", "qwen2_moe"):
        if family == "qwen2" or config.get("qkv_bias", True):
            biases = q + 2 * kv
    elif config.get("attention_bias") and family not in ("mistral", "mixtral", "phi3"):
        biases = q + 2 * kv + hidden

    # Some families normalise the queries and the keys: with one weight for all heads, or OLMoE with one for each.
    norms, norm_weights = [], 0
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        norms = [q, kv]
        norm_weights = 2 * head_dim
    elif family == "olmoe":
        norms = [q, kv]
        norm_weights = q + kv

    width = q + 2 * kv
    if family == "phi3":
        # Its values keep the whole joined product alive beside the rotated queries and keys, and its output is copied.
        width += 2 * q + kv
    return _Attention(matrices, norms, biases + norm_weights, width, attended=2 * q, rotated=q + kv)


def _latent_attention(config: Config) -> _Attention:
    """DeepSeek's: keys and values, and perhaps queries, pass through a narrow matrix and a norm."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain_dim, rotary_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    q = heads * (plain_dim + rotary_dim)
    v = heads * config["v_head_dim"]
    keys_and_values = heads * plain_dim + v

    # name: (inputs, outputs)
    sizes = {"q_a_proj": (hidden, q_rank), "q_b_proj": (q_rank, q)} if q_rank else {"q_proj": (hidden, q)}
    sizes["kv_a_proj_with_mqa"] = (hidden, kv_rank + rotary_dim)
    sizes["kv_b_proj"] = (kv_rank, keys_and_values)
    matrices = [Matrix(name, inputs, outputs, "attention") for name, (inputs, outputs) in sizes.items()]
    matrices.append(Matrix("o_proj", v, hidden, "attention", closes=True))

    norms = [rank for rank in (q_rank, kv_rank) if rank]
    small_params = sum(norms)
    if config.get("attention_bias"):
        small_params += sum(norms) + rotary_dim + hidden  # on the narrow matrices, and on o_proj
    rotated = (heads + 1) * rotary_dim  # all heads share the rotated part of a key
    return _Attention(matrices, norms, small_params, 2 * q + keys_and_values, attended=q + v, rotated=rotated)


def _mlp(hidden: int, inner: int, *, joined: bool = False, role: str = "mlp", copies: int = 1) -> list[Matrix]:
    opening = {"gate_up_proj": 2 * inner} if joined else {"gate_proj": inner, "up_proj": inner}
    matrices = [Matrix(name, hidden, outputs, role, copies) for name, outputs in opening.items()]
    return [*matrices, Matrix("down_proj", inner, hidden, role, copies, closes=True)]


def _sparse_block(config: Config) -> list[Matrix]:
    """The router, the experts, and any shared expert, which every token passes through."""
    family, hidden = config["model_type"], config["hidden_size"]
    inner = config["moe_intermediate_size" if family.startswith(("qwen", "deepseek")) else "intermediate_size"]
    matrices = [Matrix("router", hidden, _experts(config), "router")]
    matrices += _mlp(hidden, inner, joined=True, role="expert", copies=_experts(config))
    if family == "qwen2_moe":
        matrices += _mlp(hidden, config["shared_expert_intermediate_size"])
        matrices.append(Matrix("shared_expert_gate", hidden, 1, "mlp"))
    elif family.startswith("deepseek"):
        matrices += _mlp(hidden, inner * config["n_shared_experts"])
    return matrices


def _siglip(config: Config, text_hidden: int) -> int:
    """The parameters of Gemma 3's vision tower and its projector."""
    if config["vision_use_head"]:
        raise KeyError("vision_use_head")  # we do not count that head: let transformers build the model
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    attention = 4 * (hidden * hidden + hidden)
    mlp = 2 * hidden * inner + inner + hidden
    layer_norm = 2 * hidden
    layers = config["num_hidden_layers"] * (attention + mlp + 2 * layer_norm)
    patch_embedding = hidden * (config.get("num_channels", 3) * patch**2 + 1)
    position_embedding = hidden * (config["image_size"] // patch) ** 2
    projector = hidden + hidden * text_hidden  # a norm and a matrix
    return patch_embedding + position_embedding + layers + layer_norm + projector
