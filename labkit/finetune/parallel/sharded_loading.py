"""Load a model for FSDP2 so that no card ever holds all of it, and only rank 0's host memory does.

Rank 0 reads the weights. The others build the same model on the meta device, which has shapes and no memory.
accelerate then shards every copy, and broadcasts rank 0's tensors one at a time. It does so only for plain
parameters, and leaves a quantized model whole on every card, so the packed weights are first made plain parameters.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from torch import nn

from labkit.finetune.models import loading, quantized
from labkit.finetune.parallel import packed_codes
from labkit.ranks.api import all_gather_object
from labkit.ranks.launcher import is_main_process


def load_on_host(source: str, options: dict[str, Any], card: torch.device) -> Any:
    """Load the whole model into the host's memory. `options` are those of `from_pretrained`."""
    quantizing = _quantizing_on(card) if "quantization_config" in options else contextlib.nullcontext()
    with quantizing:
        return loading.load_base(source, device_map={"": "cpu"}, **options)


@contextlib.contextmanager
def _quantizing_on(card: torch.device) -> Iterator[None]:
    """Inside this block, each matrix is quantized on the card, and its codes come back to the host.

    Private API: transformers quantizes a matrix on the device where it will stay, and a CPU core needs 40 s for a
    billion weights.
    """
    from bitsandbytes import functional

    quantize = functional.quantize_4bit

    def quantize_on_card(weight: torch.Tensor, **settings: Any) -> Any:
        packed, scales = quantize(weight.to(card), **settings)
        scales.to("cpu")
        return packed.cpu(), scales

    with mock.patch.object(functional, "quantize_4bit", quantize_on_card):
        yield


def skeleton(source: str, options: dict[str, Any]) -> Any:
    """Return the same model as `load_on_host`, but with its weights on the meta device. Only its config is read."""
    options = dict(options)
    config = loading.load_config(source, trust_remote_code=options["trust_remote_code"])
    quantization = options.pop("quantization_config", None)
    stored_as = vars(config).pop("quantization_config", None)
    traits = loading.traits_of(source)
    if traits and traits.packed_as:
        quantization = transformers.BitsAndBytesConfig.from_dict(stored_as)

    with init_empty_weights():  # buffers, such as RoPE's tables, are in no checkpoint, and stay real
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    model.tie_weights()
    if quantization:
        _put_in_packed_layers(model, quantization)
        quantized.keep_packing(model)
    return model


def _put_in_packed_layers(model: Any, quantization: Any) -> None:
    """Replace the linear layers with 4-bit ones. Private API: `from_pretrained` has its quantizer take these steps."""
    from transformers.quantizers import AutoHfQuantizer

    model.hf_quantizer = quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
    quantizer.preprocess_model(model, device_map=None)
    quantizer.postprocess_model(model)


def match_main(model: Any, card: torch.device) -> None:
    """Give every rank the shapes and types of rank 0's tensors, and its quantization scales, which are not sharded.

    Every rank must call this, once the adapters are on: PEFT needs to see bitsandbytes' own parameters.
    """
    layers = quantized.packed_layers(model)
    scales = {name: layer.weight.quant_state for name, layer in layers.items()}
    for layer in layers.values():
        layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
    if layers and not packed_codes.FSDP2_SHARDS_INTEGERS:
        packed_codes.copy_floats_as_bytes()
    tensors = model.state_dict(keep_vars=True)

    from_main: list[Any] = [None, None]
    if is_main_process():
        from_main = [scales, {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}]
    dist.broadcast_object_list(from_main, src=0)
    scales, forms = from_main

    for name, (shape, dtype) in forms.items():
        tensor = tensors[name]
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            tensor.data = torch.empty(shape, dtype=dtype, device=tensor.device)
    for name, layer in layers.items():
        layer.quant_state = scales[name]  # where bitsandbytes looks, when FSDP has handed it a plain tensor
        layer.quant_state.to(card)
        layer.quant_storage = layer.weight.dtype
        layer.compute_dtype = layer.quant_state.dtype
    _fill_empty_buffers(model)


def _fill_empty_buffers(model: Any) -> None:
    """Copy from rank 0 the buffers that are empty in a skeleton, such as PEFT's copy of some embedding rows.

    accelerate sends only the state dict, which does not hold them.
    """
    empty_here = [name for name, buffer in model.named_buffers() if buffer.is_meta]
    empty_anywhere = set().union(*all_gather_object(empty_here))
    from_main = [{name: model.get_buffer(name) for name in empty_anywhere}] if is_main_process() else [{}]
    dist.broadcast_object_list(from_main, src=0)
    for name in empty_here:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, from_main[0][name])
