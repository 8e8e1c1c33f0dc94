"""Count a model's weights from its config and its family's description, without torch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from labkit import families
from labkit.families import Config, Experts, Family
from labkit.planner.shapes import Layer, Matrix, Shape


class _Attention(NamedTuple):
    matrices: list[Matrix]
    norms: list[int]  # the values that each of its own norms handles for one token
    small_params: int  # biases, and those norms' weights
    width: int  # the queries, keys and values that it keeps for one token
    attended: int  # as in `Layer`
    rotated: int


def shape_of(config: Config, name: str) -> Shape | None:
    """Return None if the family is not counted here, or if the config omits a key whose default we do not know."""
    family = families.of(config["model_type"])
    if not family.is_counted:
        return None
    try:
        if family.text_type:
            return _with_vision_tower(config, name, family)
        return _shape({**family.defaults, **config}, name, family)
    except KeyError:
        return None


def _with_vision_tower(config: Config, name: str, family: Family) -> Shape | None:
    text = shape_of({"model_type": family.text_type, **config["text_config"]}, name)
    if text is None or config["vision_config"]["vision_use_head"]:  # we do not count that head
        return None
    tower = _siglip_params(config["vision_config"], text.hidden)
    return dataclasses.replace(text, other_params=text.other_params + tower, idle_params=tower)


def _shape(config: Config, name: str, family: Family) -> Shape:
    def experts_in(index: int) -> Experts | None:
        return family.experts if family.experts and family.experts.is_in_layer(config, index) else None

    runs = itertools.groupby(range(config["num_hidden_layers"]), key=experts_in)
    layers = tuple((_layer(config, family, experts), len(list(run))) for experts, run in runs)
    return Shape(
        name,
        hidden=config["hidden_size"],
        vocabulary=config["vocab_size"],
        tied=bool(config.get("tie_word_embeddings")),
        layers=layers,
        other_params=config["hidden_size"],  # the final norm
        expert_bias_params=sum(_expert_biases(family, layer.matrices) * count for layer, count in layers),
        fp32_norms=family.has_fp32_norms,
        capped_logits=bool(config.get("final_logit_softcapping")),
        layer_class=family.layer_class,
    )


def _is_bias_on(config: Config, family: Family, key: str) -> bool:
    return key in family.bias_keys and bool(config.get(key))


def _expert_biases(family: Family, matrices: Iterable[Matrix]) -> int:
    if family.experts is None or not family.experts.has_biases:
        return 0
    return sum(matrix.outputs * matrix.copies for matrix in matrices if matrix.role == "expert")


def _layer(config: Config, family: Family, experts: Experts | None) -> Layer:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = _latent_attention(config, family) if family.has_latent_attention else _attention(config, family)
    if experts:
        feed_forward = _sparse_block(config, experts)
    else:
        feed_forward = _mlp(hidden, config["intermediate_size"], joined=family.has_joined_projections)
    norms = [hidden] * (4 if family.has_norms_after_blocks else 2)

    small_params = attention.small_params + sum(norms) + _expert_biases(family, feed_forward)
    if _is_bias_on(config, family, "mlp_bias"):
        small_params += sum(matrix.outputs for matrix in feed_forward if matrix.role == "mlp")
    if family.has_attention_sinks:
        small_params += heads
    if experts and experts.has_biases:
        small_params += families.expert_count(config)  # the router's bias

    return Layer(
        matrices=(*attention.matrices, *feed_forward),
        norms=tuple(norms),
        head_norms=tuple(attention.norms),
        other_params=small_params,
        attention_width=attention.width,
        top_k=config["num_experts_per_tok"] if experts else 0,
        score_bytes=heads * family.bytes_per_score,
        attended=attention.attended,
        rotated=attention.rotated,
    )


def _attention(config: Config, family: Family) -> _Attention:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q = heads * head_dim  # the width of the queries
    kv = (config["num_key_value_heads"] or heads) * head_dim  # the width of the keys, and also of the values

    width = q + 2 * kv
    opening = {"q_proj": q, "k_proj": kv, "v_proj": kv}
    if family.has_joined_projections:
        opening = {"qkv_proj": q + 2 * kv}
        # The values keep the whole joined product alive beside the rotated queries and keys, and the output is copied.
        width += 2 * q + kv
    matrices = [Matrix(name, hidden, outputs, "attention") for name, outputs in opening.items()]
    matrices.append(Matrix("o_proj", q, hidden, "attention", closes=True))

    biases = 0
    if family.always_has_qkv_bias or _is_bias_on(config, family, "qkv_bias"):
        biases = q + 2 * kv
    elif _is_bias_on(config, family, "attention_bias"):
        biases = q + 2 * kv + hidden

    norms = [] if family.qk_norm == "none" else [q, kv]
    norm_weights = 2 * head_dim if family.qk_norm == "shared by heads" else sum(norms)
    return _Attention(matrices, norms, biases + norm_weights, width, attended=2 * q, rotated=q + kv)


def _latent_attention(config: Config, family: Family) -> _Attention:
    """Count multi-head latent attention: keys and values, and perhaps queries, pass a narrow matrix and a norm."""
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
    if _is_bias_on(config, family, "attention_bias"):
        small_params += sum(norms) + rotary_dim + hidden  # on the narrow matrices, and on o_proj
    rotated = (heads + 1) * rotary_dim  # all heads share the rotated part of a key
    return _Attention(matrices, norms, small_params, 2 * q + keys_and_values, attended=q + v, rotated=rotated)


def _mlp(hidden: int, inner: int, *, joined: bool = False, role: str = "mlp", copies: int = 1) -> list[Matrix]:
    opening = {"gate_up_proj": 2 * inner} if joined else {"gate_proj": inner, "up_proj": inner}
    matrices = [Matrix(name, hidden, outputs, role, copies) for name, outputs in opening.items()]
    return [*matrices, Matrix("down_proj", inner, hidden, role, copies, closes=True)]


def _sparse_block(config: Config, experts: Experts) -> list[Matrix]:
    """Return the matrices of the router, of the experts, and of any shared expert."""
    hidden = config["hidden_size"]
    count = families.expert_count(config)
    matrices = [Matrix("router", hidden, count, "router")]
    matrices += _mlp(hidden, config[experts.width_key], joined=True, role="expert", copies=count)
    if experts.shared_width:
        matrices += _mlp(hidden, experts.shared_width(config))
    if experts.has_shared_gate:
        matrices.append(Matrix("shared_expert_gate", hidden, 1, "mlp"))
    return matrices


def _siglip_params(config: Config, text_hidden: int) -> int:
    """Count the parameters of a SigLIP vision tower and its projector."""
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    attention = 4 * (hidden * hidden + hidden)
    mlp = 2 * hidden * inner + inner + hidden
    layer_norm = 2 * hidden
    layers = config["num_hidden_layers"] * (attention + mlp + 2 * layer_norm)
    patch_embedding = hidden * (config.get("num_channels", 3) * patch**2 + 1)
    position_embedding = hidden * (config["image_size"] // patch) ** 2
    projector = hidden + hidden * text_hidden  # a norm and a matrix
    return patch_embedding + position_embedding + layers + layer_norm + projector
