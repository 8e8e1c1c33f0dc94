"""The shapes of the common families, from a config alone. Tests hold each against transformers' own model."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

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


def shape_of(config: Config, name: str) -> Shape | None:
    """None for another family, or for a config that leaves out a key whose default only transformers knows."""
    try:
        if config["model_type"] == "gemma3":
            text = shape_of({"model_type": "gemma3_text", **config["text_config"]}, name)
            tower = _siglip(config["vision_config"], config["text_config"]["hidden_size"])
            return text and dataclasses.replace(text, other_params=text.other_params + tower, idle_params=tower)
        stem, defaults = FAMILIES[config["model_type"]]
        return _shape({**defaults, **config}, name, stem)
    except KeyError:
        return None


def _shape(c: Config, name: str, stem: str) -> Shape:
    kinds = [_is_sparse(c, index) for index in range(c["num_hidden_layers"])]
    layers = tuple((_layer(c, sparse), len(list(run))) for sparse, run in itertools.groupby(kinds))
    return Shape(
        name,
        c["hidden_size"],
        c["vocab_size"],
        bool(c.get("tie_word_embeddings")),
        layers,
        other_params=c["hidden_size"],
        expert_bias_params=sum(_expert_biases(c, layer.matrices) * count for layer, count in layers),
        fp32_norms=stem.startswith(("Gemma", "GptOss")),
        capped_logits=bool(c.get("final_logit_softcapping")),
        layer_class=f"{stem}DecoderLayer",
    )


def _is_sparse(c: Config, index: int) -> bool:
    if c["model_type"] in ("qwen2_moe", "qwen3_moe"):
        return (
            index not in (c.get("mlp_only_layers") or ())
            and (index + 1) % c.get("decoder_sparse_step", 1) == 0
            and _experts(c) > 0
        )
    if c["model_type"].startswith("deepseek"):
        return index >= c["first_k_dense_replace"]
    return c["model_type"] in ("mixtral", "olmoe", "granitemoe", "gpt_oss")


def _experts(c: Config) -> int:
    return c[next((key for key in ("num_local_experts", "num_experts") if key in c), "n_routed_experts")]


def _expert_biases(c: Config, matrices: Any) -> int:
    return sum(m.outputs * m.copies for m in matrices if m.role == "expert") * (c["model_type"] == "gpt_oss")


def _layer(c: Config, sparse: bool) -> Layer:
    family, hidden = c["model_type"], c["hidden_size"]
    attention, norms, small, width = (_latent_attention if family.startswith("deepseek") else _attention)(c)
    outer = [hidden] * (4 if family.startswith("gemma") else 2)
    feed = _sparse_block(c) if sparse else _mlp(hidden, c["intermediate_size"], joined=family == "phi3")
    small += sum(outer) + _expert_biases(c, feed)
    if c.get("mlp_bias") and family in ("llama", "deepseek_v2"):
        small += sum(matrix.outputs for matrix in feed if matrix.role == "mlp")
    if family == "gpt_oss":
        small += c["num_attention_heads"] + _experts(c)  # attention sinks, and the router's bias
    # SDPA can neither cap scores nor add sinks. Gemma 2 keeps the tanh, an fp32 softmax and its cast; gpt-oss a softmax.
    scores = c["num_attention_heads"] * {"gemma2": 2 + 4 + 2, "gpt_oss": 2}.get(family, 0)
    return Layer((*attention, *feed), (*outer, *norms), small, width, c["num_experts_per_tok"] if sparse else 0, scores)


def _attention(c: Config) -> tuple[list[Matrix], list[int], int, int]:
    """Matrices, norms, small parameters and width."""
    family, hidden, heads = c["model_type"], c["hidden_size"], c["num_attention_heads"]
    head = c.get("head_dim") or hidden // heads
    q, kv = heads * head, (c["num_key_value_heads"] or heads) * head
    opening = {"qkv_proj": q + 2 * kv} if family == "phi3" else {"q_proj": q, "k_proj": kv, "v_proj": kv}
    matrices = [Matrix(name, hidden, outputs, "attention") for name, outputs in opening.items()]
    matrices.append(Matrix("o_proj", q, hidden, "attention", closes=True))
    small = 0
    if family in ("qwen2", "qwen2_moe"):
        small = (q + 2 * kv) * (family == "qwen2" or c.get("qkv_bias", True))
    elif c.get("attention_bias") and family not in ("mistral", "mixtral", "phi3"):
        small = q + 2 * kv + hidden
    norm_weights = {"qwen3": 2 * head, "qwen3_moe": 2 * head, "gemma3_text": 2 * head, "olmoe": q + kv}.get(family, 0)
    # Phi-3's values keep the whole joined product alive beside the rotated queries and keys, and its output is copied.
    width = q + 2 * kv + (2 * q + kv) * (family == "phi3")
    return matrices, [q, kv] if norm_weights else [], small + norm_weights, width


def _latent_attention(c: Config) -> tuple[list[Matrix], list[int], int, int]:
    hidden, heads, q_rank, kv_rank = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    q, v = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]), heads * c["v_head_dim"]
    sizes = {"q_a_proj": (hidden, q_rank), "q_b_proj": (q_rank, q)} if q_rank else {"q_proj": (hidden, q)}
    sizes["kv_a_proj_with_mqa"] = (hidden, kv_rank + c["qk_rope_head_dim"])
    sizes["kv_b_proj"] = (kv_rank, heads * c["qk_nope_head_dim"] + v)
    matrices = [Matrix(name, inputs, outputs, "attention") for name, (inputs, outputs) in sizes.items()]
    matrices.append(Matrix("o_proj", v, hidden, "attention", closes=True))
    norms = [rank for rank in (q_rank, kv_rank) if rank]
    biases = (sum(norms) + c["qk_rope_head_dim"] + hidden) * bool(c.get("attention_bias"))
    return matrices, norms, sum(norms) + biases, 2 * q + sizes["kv_b_proj"][1]


def _mlp(hidden: int, inner: int, *, joined: bool = False, role: str = "mlp", copies: int = 1) -> list[Matrix]:
    opening = {"gate_up_proj": 2 * inner} if joined else {"gate_proj": inner, "up_proj": inner}
    matrices = [Matrix(name, hidden, outputs, role, copies) for name, outputs in opening.items()]
    return [*matrices, Matrix("down_proj", inner, hidden, role, copies, closes=True)]


def _sparse_block(c: Config) -> list[Matrix]:
    family, hidden = c["model_type"], c["hidden_size"]
    inner = c["moe_intermediate_size" if family.startswith(("qwen", "deepseek")) else "intermediate_size"]
    matrices = [Matrix("router", hidden, _experts(c), "router")]
    matrices += _mlp(hidden, inner, joined=True, role="expert", copies=_experts(c))
    if family == "qwen2_moe":
        matrices += [
            *_mlp(hidden, c["shared_expert_intermediate_size"]),
            Matrix("shared_expert_gate", hidden, 1, "mlp"),
        ]
    elif family.startswith("deepseek"):
        matrices += _mlp(hidden, inner * c["n_shared_experts"])
    return matrices


def _siglip(c: Config, text_hidden: int) -> int:
    """Gemma 3's vision tower and its projector."""
    if c["vision_use_head"]:
        raise KeyError("vision_use_head")
    hidden, inner, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    layer = 4 * hidden * (hidden + 1) + 2 * hidden * inner + inner + 5 * hidden
    embeddings = hidden * (c.get("num_channels", 3) * patch**2 + 1 + (c["image_size"] // patch) ** 2)
    return embeddings + c["num_hidden_layers"] * layer + 3 * hidden + hidden * text_hidden
