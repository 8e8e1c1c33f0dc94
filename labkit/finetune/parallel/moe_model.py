"""Build and run this rank's part of a mixture of experts: transformers' model, with our experts and attention."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from labkit import machine
from labkit.errors import UserError
from labkit.finetune.data.encoding import IGNORED, Row
from labkit.finetune.models import loading
from labkit.finetune.parallel import kernels, moe_weights
from labkit.finetune.parallel.expert_parallel import ExpertMesh, ParallelExperts
from labkit.kernel_support import KernelChoice
from labkit.planner.step import CHUNK_TOKENS

ATTENTION = "labkit_documents"  # the name under which transformers knows `_attend_by_document`
LOSS_CHUNK = CHUNK_TOKENS  # logits are made for this many tokens at a time
# cuDNN's attention is left out: it builds a kernel for each length that it meets, and every document has its own.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


# Building the model


def spans_cards(choice: KernelChoice, mesh: ExpertMesh) -> bool:
    """Return whether one process spreads the layers over all the cards, as NVIDIA's baseline does."""
    return choice.experts == "hf" and mesh.world_size == 1 and machine.card_count() > 1


def load(source: str, choice: KernelChoice, mesh: ExpertMesh, device: torch.device) -> tuple[Any, int | None]:
    """Return the model, ready to train, and the bytes that this rank read (None if transformers did the reading)."""
    dtype = torch.bfloat16 if choice.precision == "bf16" else torch.float32  # the others keep master weights
    if choice.experts == "hf":
        kernels.guard_transformers_experts()
        device_map = "balanced" if spans_cards(choice, mesh) else {"": device}
        model = loading.load_base(source, dtype=dtype, attn_implementation=ATTENTION, device_map=device_map)
        return model.train(), None
    model = _empty_model(loading.load_config(source), choice, mesh, dtype, device)
    bytes_read = moe_weights.load_pretrained(model, source, mesh)
    return model.train(), bytes_read


def _empty_model(config: Any, choice: KernelChoice, mesh: ExpertMesh, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a model that has memory for this rank's experts only, and whose weights are not yet set."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=ATTENTION)

    # Take transformers' experts out first, so that they never get memory.
    expert_shapes = {}
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            expert_shapes[layer] = layer.mlp.experts.down_proj.shape  # [experts, hidden, inner]
            layer.mlp.experts = None
    model.to_empty(device=device).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)  # its tables are in no checkpoint

    for layer, (experts, hidden, inner) in expert_shapes.items():
        kernel = make_kernel(choice, experts // mesh.ep_size, hidden, inner, dtype, device)
        layer.mlp.experts = ParallelExperts(kernel, experts, mesh)

    if choice.uses_te or choice.emulated:  # attention's projections then run in the low precision too
        make_linear = _linear_maker(choice, dtype, device)
        for layer in model.model.layers:
            for name, old in list(layer.self_attn.named_children()):
                if isinstance(old, nn.Linear) and old.bias is None:
                    setattr(layer.self_attn, name, make_linear(old.in_features, old.out_features))
    return model


def make_kernel(
    choice: KernelChoice, experts: int, hidden: int, inner: int, dtype: torch.dtype, device: torch.device
) -> kernels.Kernel:
    """Return the kernel for one layer's experts on this rank. Its weights are not yet set."""
    multiple = choice.alignment
    if choice.experts == "grouped":
        itemsize = 2 if choice.precision == "mixed" else dtype.itemsize
        multiple = max(multiple, 16 // itemsize)  # grouped_mm needs strides in multiples of 16 bytes
    if hidden % multiple or inner % multiple:
        raise UserError(
            f"{choice.experts} in {choice.precision} needs widths that are multiples of {multiple}, not {hidden} and {inner}."
        )
    if choice.experts in ("loop", "te-loop"):
        return kernels.LoopKernel(experts, hidden, inner, _linear_maker(choice, dtype, device), choice.alignment)
    if choice.experts == "grouped":
        return kernels.GroupedKernel(experts, hidden, inner, dtype, device)
    from labkit.finetune.parallel import te_kernels

    if choice.experts == "te-fused":
        return te_kernels.FusedKernel(experts, hidden, inner, dtype, device)
    return te_kernels.GroupedKernel(experts, hidden, inner, dtype, device, choice.alignment)


def _linear_maker(choice: KernelChoice, dtype: torch.dtype, device: torch.device) -> kernels.LinearMaker:
    if choice.uses_te:
        from labkit.finetune.parallel import te_kernels

        return te_kernels.linear_maker(dtype, device)
    linear = _emulated_mxfp8_linear() if choice.emulated else nn.Linear

    def make(inputs: int, outputs: int) -> nn.Module:
        return linear(inputs, outputs, bias=False, dtype=dtype, device="meta").to_empty(device=device)

    return make


def _emulated_mxfp8_linear() -> Any:
    """Return torchao's MXFP8 linear layer. Private API: it is under `prototype`, and may change in any release."""
    try:
        from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
        from torchao.quantization.quantize_.common import KernelPreference
    except ImportError:
        raise UserError("Emulated MXFP8 needs torchao 0.18: install labkit's sharding extra.") from None
    return functools.partial(MXFP8Linear, kernel_preference=KernelPreference.EMULATED)


def enable_checkpointing(model: Any, choice: KernelChoice) -> None:
    """Turn on activation checkpointing, which recomputes each layer in backward."""
    if not choice.uses_te:
        model.activation_checkpointing_enable()
        return
    from labkit.finetune.parallel import te_kernels

    def checkpointed(forward: Callable[..., Any], hidden: torch.Tensor, **others: Any) -> Any:
        return te_kernels.checkpoint(functools.partial(forward, **others), hidden)

    for layer in model.model.layers:
        layer.forward = functools.partial(checkpointed, layer.forward)


@contextlib.contextmanager
def autocast(choice: KernelChoice) -> Iterator[None]:
    """Set the precision of a forward pass. Under FP8, all but Transformer Engine's products runs in bf16."""
    with contextlib.ExitStack() as contexts:
        if choice.planned_as == "mixed":
            contexts.enter_context(torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16))
        if choice.uses_te:
            from labkit.finetune.parallel import te_kernels

            contexts.enter_context(te_kernels.autocast(choice.precision))
        yield


# Running it on packed rows, so that no padding is sent to the experts


@dataclass
class PackedBatch:
    input_ids: torch.Tensor  # [1, tokens]: all the examples, end to end
    position_ids: torch.Tensor  # [1, tokens]: they start from 0 again in each example
    documents: list[int]  # the length of each example
    real_tokens: int  # before the padding at the end
    loss_positions: torch.Tensor  # [loss tokens]: the tokens whose prediction carries loss
    targets: torch.Tensor  # [loss tokens]: what each should predict

    def model_inputs(self, device: torch.device) -> dict[str, Any]:
        return {
            "input_ids": self.input_ids.to(device, non_blocking=True),
            "position_ids": self.position_ids.to(device, non_blocking=True),
            "documents": self.documents,
            "use_cache": False,
        }


def collate(rows: list[Row], choice: KernelChoice) -> PackedBatch:
    """Join the rows into one, so that the experts get almost no padding."""
    input_ids = []
    labels = []
    documents = []
    for row in rows:
        input_ids += row["input_ids"]
        labels += row["labels"]
        documents += row.get("seq_lengths", [len(row["input_ids"])])
    real_tokens = len(input_ids)

    # Matrix products want a round number of rows. The padding is one more document, with nothing to learn.
    padding = -real_tokens % max(16, choice.alignment)
    if padding:
        input_ids += [0] * padding
        labels += [IGNORED] * padding
        documents.append(padding)

    position_ids = torch.cat([torch.arange(length) for length in documents])
    # Each token predicts the next, except that nothing predicts the first token of a document.
    targets = torch.tensor(labels).masked_fill(position_ids == 0, IGNORED).roll(-1)
    loss_positions = (targets != IGNORED).nonzero().flatten()
    return PackedBatch(
        torch.tensor([input_ids]), position_ids[None], documents, real_tokens, loss_positions, targets[loss_positions]
    )


def _attend_by_document(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim]
    key: torch.Tensor,  # [1, key-value heads, tokens, head_dim], and so is value
    value: torch.Tensor,
    mask: Any,
    *,
    documents: list[int],
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Run causal attention within each document of a packed row. One mask would grow with the row's length squared."""
    if query.dtype == torch.float32 and not torch.is_autocast_enabled(query.device.type):
        # In fp32, only the kernel that holds [heads, tokens, tokens] lets several heads share their keys on a GPU.
        sharers = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(sharers, dim=1)
        value = value.repeat_interleave(sharers, dim=1)
    queries, keys, values = (tensor.split(documents, dim=2) for tensor in (query, key, value))
    outputs = []
    with sdpa_kernel(_ATTENTION_KERNELS):
        for q, k, v in zip(queries, keys, values, strict=True):
            output = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None  # [1, tokens, heads, head_dim], and no attention weights


transformers.AttentionInterface.register(ATTENTION, _attend_by_document)


def losses(model: Any, batch: PackedBatch, *, with_aux_loss: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the cross-entropy, summed over the tokens that carry loss, and if asked the load-balancing loss."""
    output = model.model(**batch.model_inputs(model.device), output_router_logits=with_aux_loss)
    hidden = output.last_hidden_state[0]  # [tokens, hidden]
    hidden = hidden.index_select(0, batch.loss_positions.to(hidden.device, non_blocking=True))  # [loss tokens, hidden]

    def cross_entropy(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()  # [chunk, vocabulary]
        return F.cross_entropy(logits, targets.to(logits.device, non_blocking=True), reduction="sum")

    if len(hidden) <= LOSS_CHUNK:
        summed = cross_entropy(hidden, batch.targets)
    else:  # recomputing each chunk's logits in backward means that only one chunk's exist at a time
        chunks = zip(hidden.split(LOSS_CHUNK), batch.targets.split(LOSS_CHUNK), strict=True)
        summed = torch.stack([checkpoint(cross_entropy, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    if not with_aux_loss:
        return summed, None
    router_logits = tuple(logits[: batch.real_tokens] for logits in output.router_logits)  # each [tokens, experts]
    return summed, _load_balancing_loss(router_logits, model.config.num_experts_per_tok).to(summed.device)


def _load_balancing_loss(router_logits: tuple[torch.Tensor, ...], top_k: int) -> torch.Tensor:
    """Return the routers' load-balancing loss. Private API: transformers does not export its function for it."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(router_logits, router_logits[0].shape[1], top_k)
