"""Let the output head and the embedding train correctly under FSDP2, beside an adapter and with TRL's fused loss."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any, cast
from unittest import mock

from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def gather_for_fused_loss(model: Any) -> None:
    """Have FSDP2 gather the output head, and reduce its gradient, although TRL's fused loss never calls the head.

    FSDP2 does both in hooks around a module's forward pass. accelerate usually puts the head in one unit with the final
    norm, whose pass runs those hooks. But it finds no such norm in a model under an adapter, nor in OPT or Gemma 3,
    and then the head is a unit of its own. TRL gathers that head itself, with `full_tensor`, whose backward pass takes
    every rank to have the same gradient. Each rank would keep the gradient of its own batch, and nothing would fail.
    So the hidden states go through the head's hooks, with a forward pass that returns them as they are.
    """

    def through_the_hooks(_: Any, __: Any, output: Any) -> None:
        head = model.get_output_embeddings()
        if isinstance(head, FSDPModule) and any(isinstance(p, DTensor) for p in cast(Any, head).parameters()):
            with mock.patch.object(head, "forward", lambda hidden: hidden):
                output.last_hidden_state = cast(Any, head)(output.last_hidden_state)

    model.base_model.register_forward_hook(through_the_hooks)


def keep_ties(accelerator: Any, model: Any) -> None:
    """Let accelerate shard a model whose tied embedding or output head PEFT has wrapped.

    Private API: accelerate moves the model to the meta device, which unties its weights, and calls `tie_weights`. That
    knows nothing of the wrappers: it fails, or ties the frozen head to the embedding's trained copy. So we replace it.
    accelerate also misses the tie, and would put one weight in two units. So we hide both layers from it, and they stay
    together in the root unit.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = bool(set(embedding.parameters()) & set(head.parameters()))
    is_wrapped = any(embedding.children()) or any(head.children())
    if not (is_tied and is_wrapped):
        return

    holders = defaultdict(list)  # for each weight, every module that holds it, and under which name
    for module in (*embedding.modules(), *head.modules()):
        for name, weight in module.named_parameters(recurse=False):
            holders[id(weight)].append((module, name))

    def tie_again() -> None:
        for (first, first_name), *others in holders.values():
            for module, name in others:
                setattr(module, name, getattr(first, first_name))

    prepare = accelerator.prepare

    def prepare_with_ties(*objects: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(model, "tie_weights", tie_again))
            patches.enter_context(mock.patch.object(model, "get_input_embeddings", lambda: None))
            patches.enter_context(mock.patch.object(model, "get_output_embeddings", lambda: None))
            return prepare(*objects, **options)

    accelerator.prepare = prepare_with_ties


def show_bias_of_wrapped_head() -> None:
    """Expose the head's bias for TRL's fused loss. Private API: PEFT's wrapper for single trained rows hides it."""
    from peft.utils.other import TrainableTokensWrapper

    cast(Any, TrainableTokensWrapper).bias = property(lambda wrapper: wrapper.original_module.bias)
