"""Read the shape of any other architecture from a model that transformers builds on the meta device."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from labkit import noise
from labkit.errors import UserError
from labkit.planner.shapes import Layer, Matrix, Shape, runs_of


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide transformers' warnings, which are about running a model. Restore them afterwards, for a trainer's sake."""
    noise.hush()
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@_without_warnings()
def build(config: dict[str, Any], name: str, **options: Any) -> Any:
    """Build the causal language model on the default device. No code from the config's repository runs."""
    import transformers

    family = config["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{name} has the model_type {family!r}, which transformers {transformers.__version__} does not know."
        )
    ours = {key: value for key, value in config.items() if key not in ("model_type", "auto_map", "quantization_config")}
    try:
        settings = transformers.AutoConfig.for_model(family, **ours)
        is_causal = type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal or _has_encoder(settings, config.get("architectures") or []):
            raise UserError(f"{name} is a {family} model, not a causal language model.")
        return transformers.AutoModelForCausalLM.from_config(settings, **options)
    except UserError:
        raise
    except Exception as error:  # each architecture rejects a bad config in its own way
        raise UserError(f"transformers cannot build {name}: {' '.join(str(error).split())[:300]}") from error


def _has_encoder(settings: Any, architectures: list[str]) -> bool:
    """Return whether this is an encoder model, such as BART or BERT. transformers would build a causal one from it."""
    if getattr(settings, "is_encoder_decoder", False) or "MaskedLM" in " ".join(architectures):
        return True
    return getattr(settings, "is_decoder", None) is False and hasattr(settings, "type_vocab_size")


def decoder_layers(model: Any) -> Any:
    """Return the model's decoder layers: the largest list of modules that text passes through."""
    import torch

    lists = [m for key, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and not _is_not_text(key)]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of layers that the planner can find.")
    return max(lists, key=_count)


def shape_of(config: dict[str, Any], name: str) -> Shape:
    import torch

    with torch.device("meta"):
        model = build(config, name)
    text_config = model.config.get_text_config()
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    vocabulary, hidden = embedding.shape
    tied = head is None or head.weight is embedding
    blocks = decoder_layers(model)
    is_rotary = any("Rotary" in type(module).__name__ for module in model.modules())
    layers = [_layer(block, hidden, _top_k(text_config), is_rotary) for block in blocks]

    in_ends = embedding.numel() if tied else 2 * embedding.numel()
    in_layers = sum(layer.params for layer in layers)
    expert_biases = 0
    for key, parameter in blocks.named_parameters():
        if ".experts." in key and key.endswith("bias") and parameter.dim() == 2:
            expert_biases += parameter.numel()
    return Shape(
        name,
        hidden,
        vocabulary,
        tied,
        layers=runs_of(layers),
        other_params=_count(model) - in_layers - in_ends,
        expert_bias_params=expert_biases,
        idle_params=sum(p.numel() for key, p in model.named_parameters() if _is_not_text(key)),
        capped_logits=bool(getattr(text_config, "final_logit_softcapping", None)),
        layer_class=type(blocks[0]).__name__,
    )


def _top_k(text_config: Any) -> int:
    """Return how many experts a token uses, or 0 in a dense model. Families name that setting differently."""
    for key in ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"):
        if value := getattr(text_config, key, None):
            return value if isinstance(value, int) else max(value)  # some list it for each layer
    return 0


def _count(module: Any) -> int:
    return sum(p.numel() for p in module.parameters())


def _is_not_text(key: str) -> bool:
    return any(word in key for word in ("vision", "visual", "audio", "multi_modal"))


def _layer(block: Any, hidden: int, top_k: int, is_rotary: bool) -> Layer:
    matrices = _matrices(block, hidden)
    sparse = any(m.role == "expert" for m in matrices)
    if sparse and not top_k:
        raise UserError(f"The config does not say how many experts of {type(block).__name__} a token uses.")
    norms = [type(module).__name__ for module in block.children() if "norm" in type(module).__name__.lower()]
    width = sum(m.outputs for m in matrices if m.role == "attention" and not m.closes)
    queries = sum(m.inputs for m in matrices if m.role == "attention" and m.closes)
    # A state-space layer has the same matrices, and compares no token with another.
    compares_tokens = any(type(module).__name__.endswith("Attention") for module in block.modules())
    return Layer(
        matrices,
        norms=(hidden,) * len(norms),
        other_params=_count(block) - sum(m.params for m in matrices),
        attention_width=width,
        top_k=top_k if sparse else 0,
        attended=2 * queries if compares_tokens else 0,
        rotated=(width + queries) // 2 if compares_tokens and is_rotary else 0,
        has_fused_norms=set(norms) == {"LayerNorm"},
    )


def _matrices(block: Any, hidden: int) -> tuple[Matrix, ...]:
    matrices: list[Matrix] = []
    closing: dict[str, int] = {}  # by the module that groups them: the index of its last map back to the hidden size
    for key, module in block.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            matrix = _matrix(key, module, name, parameter.shape, hidden)
            if matrix is None:
                continue
            # GPT-J and others declare q, k or v last, which the sizes alone do not tell from the output.
            if matrix.outputs == hidden and matrix.role != "router" and not matrix.name.startswith(("q", "k", "v")):
                group = key if matrix.role == "expert" else key.rpartition(".")[0]
                closing[group] = len(matrices)
            matrices.append(matrix)
    for index in closing.values():
        matrices[index] = dataclasses.replace(matrices[index], closes=True)
    return tuple(matrices)


def _matrix(key: str, module: Any, name: str, shape: Any, hidden: int) -> Matrix | None:
    """Describe the parameter `name` of the module `key`, or return None if it is not a matrix."""
    import torch

    leaf = key.rpartition(".")[2]
    kind = type(module).__name__
    if len(shape) == 3 and "expert" in key:
        experts = shape[0]
        inner = shape[1:].numel() // hidden
        if "down" in name or "out" in key:
            return Matrix(name, inner, hidden, "expert", experts, closes=True)
        return Matrix(name, hidden, inner, "expert", experts)
    if name != "weight":
        return None
    if len(shape) == 2 and (leaf in ("gate", "router") or "Router" in kind):
        return Matrix("router", shape[1], shape[0], "router")
    role = "attention" if "att" in key.lower() or "mixer" in key else "mlp"
    if isinstance(module, torch.nn.Linear):
        return Matrix(leaf, shape[1], shape[0], role)
    if kind == "Conv1D":  # GPT-2's linear layer, whose weight is [inputs, outputs]
        return Matrix(leaf, shape[0], shape[1], role)
    return None
