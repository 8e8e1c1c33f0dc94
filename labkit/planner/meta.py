"""The shape of any other architecture, read from a model that transformers builds on the meta device."""

from __future__ import annotations

import itertools
from typing import Any

from labkit import noise
from labkit.errors import UserError
from labkit.planner.shapes import Layer, Matrix, Shape


def build(config: dict[str, Any], name: str, **options: Any) -> Any:
    """The causal language model, on whatever device is the default. No code from the config's repository runs."""
    noise.hush()
    import transformers

    transformers.logging.set_verbosity_error()
    family = config["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} has the model_type {family!r}, which transformers {transformers.__version__} does not know."
        )
    ours = {key: value for key, value in config.items() if key not in ("model_type", "auto_map", "quantization_config")}
    try:
        settings = transformers.AutoConfig.for_model(family, **ours)
        architectures = " ".join(config.get("architectures") or ["CausalLM"])
        if (
            type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or getattr(settings, "is_encoder_decoder", False)
            or "MaskedLM" in architectures
            or (getattr(settings, "is_decoder", None) is False and hasattr(settings, "type_vocab_size"))
        ):
            raise UserError(f"{name} is a {family} model, not a causal language model.")
        return transformers.AutoModelForCausalLM.from_config(settings, **options)
    except UserError:
        raise
    except Exception as error:  # each architecture rejects a bad config in its own way
        raise UserError(f"transformers cannot build {name}: {' '.join(str(error).split())[:300]}") from error


def decoder_layers(model: Any) -> Any:
    import torch

    lists = [m for key, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and not _is_other_sense(key)]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of layers that the planner can find.")
    return max(lists, key=_count)


def shape_of(config: dict[str, Any], name: str) -> Shape:
    import torch

    with torch.device("meta"):
        model = build(config, name)
    text, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    head, blocks = model.get_output_embeddings(), decoder_layers(model)
    top_k = next(
        (
            getattr(text, key)
            for key in ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
            if getattr(text, key, None)
        ),
        0,
    )
    hidden = embedding.shape[1]
    layers = [_layer(block, hidden, top_k if isinstance(top_k, int) else max(top_k)) for block in blocks]
    tied = head is None or head.weight is embedding
    in_experts = sum(
        p.numel()
        for key, p in blocks.named_parameters()
        if ".experts." in key and key.endswith("bias") and p.dim() == 2
    )
    return Shape(
        name,
        hidden,
        embedding.shape[0],
        tied,
        tuple((layer, len(list(run))) for layer, run in itertools.groupby(layers)),
        other_params=_count(model) - sum(layer.params for layer in layers) - embedding.numel() * (1 if tied else 2),
        expert_bias_params=in_experts,
        idle_params=sum(p.numel() for key, p in model.named_parameters() if _is_other_sense(key)),
        capped_logits=bool(getattr(text, "final_logit_softcapping", None)),
        layer_class=type(blocks[0]).__name__,
    )


def _count(module: Any) -> int:
    return sum(p.numel() for p in module.parameters())


def _is_other_sense(key: str) -> bool:
    return any(word in key for word in ("vision", "visual", "audio", "multi_modal"))


def _layer(block: Any, hidden: int, top_k: int) -> Layer:
    import torch

    found: list[tuple[str, Matrix]] = []
    for key, module in block.named_modules():
        parent, _, leaf = key.rpartition(".")
        for own, p in module.named_parameters(recurse=False):
            if p.dim() == 3 and "expert" in key:
                closes = "down" in own or "out" in key
                inner = p[0].numel() // hidden
                inputs, outputs = (inner, hidden) if closes else (hidden, inner)
                found.append((key, Matrix(own, inputs, outputs, "expert", len(p), closes)))
            elif p.dim() == 2 and own == "weight" and (leaf in ("gate", "router") or "Router" in type(module).__name__):
                found.append((key, Matrix("router", p.shape[1], p.shape[0], "router")))
            elif own == "weight" and (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"):
                outputs, inputs = p.shape if isinstance(module, torch.nn.Linear) else p.shape[::-1]
                role = "attention" if "att" in key.lower() or "mixer" in key else "mlp"
                found.append((parent, Matrix(leaf, inputs, outputs, role)))
    # A block's last map back to the hidden size closes it; GPT-J and others declare theirs early, by name.
    closing = {parent: m for parent, m in found if m.outputs == hidden and not m.name.startswith(("q", "k", "v"))}
    matrices = tuple(
        Matrix(
            m.name, m.inputs, m.outputs, m.role, m.copies, m.closes or (m.role != "router" and closing.get(parent) is m)
        )
        for parent, m in found
    )
    norms = tuple(hidden for module in block.children() if "norm" in type(module).__name__.lower())
    width = sum(m.outputs for m in matrices if m.role == "attention" and not m.closes)
    sparse = any(m.role == "expert" for m in matrices)
    if sparse and not top_k:
        raise UserError(f"The config does not say how many experts of {type(block).__name__} a token uses.")
    return Layer(matrices, norms, _count(block) - sum(m.params for m in matrices), width, top_k * sparse)
