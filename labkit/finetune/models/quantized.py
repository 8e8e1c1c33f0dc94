"""Handle quantized weights: QLoRA's 4-bit layers, and checkpoints that come in fp8 or mxfp4."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

from labkit.traits import ModelTraits


def nf4(compute_dtype: str, storage: str | None = None) -> Any:
    """Return the config of QLoRA's quantization. A result must be opened with the rounding that it was trained on."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
        bnb_4bit_quant_storage=storage,
    )


def packed_layers(model: Any) -> dict[str, Any]:
    """Return bitsandbytes' 4-bit linear layers by name, but not PEFT's wrappers, which have the same class name."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ == "Linear4bit" and not hasattr(module, "base_layer")
    }


def keep_packing(model: Any) -> None:
    """Keep bitsandbytes from repacking the 4-bit layers when it first evaluates them on a CPU with AVX512-BF16.

    Private API: a repacked layer computes in bf16 and gives wrong gradients, so one validation would spoil the run.
    """
    for layer in packed_layers(model).values():
        layer.support_avx512bf16_for_cpu = False
        _unpack_as_one_row()


@functools.cache
def _unpack_as_one_row() -> Any:
    """Correct bitsandbytes' unpacking on CPUs. Return torch's handle on the correction, which must be kept.

    Private API: with AVX-512, its kernel assumes that each row of a matrix starts a new block of codes. For a width
    such as 96 it then takes the wrong scales. A matrix that is unpacked as one long row has no such problem.
    """
    import torch

    operator = "bitsandbytes::dequantize_4bit"
    plain = torch.library.get_kernel(operator, "CPU")

    def unpack(keys: Any, codes: Any, scales: Any, blocksize: int, kind: str, shape: list[int], dtype: Any) -> Any:
        if shape[-1] % blocksize == 0 or len(shape) == 1:
            return plain.call_boxed(keys, codes, scales, blocksize, kind, shape, dtype)
        return plain.call_boxed(keys, codes, scales, blocksize, kind, [1, math.prod(shape)], dtype).reshape(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        library.impl(operator, unpack, "CPU", with_keyset=True, allow_override=True)
    return library


def retype_packed(model: Any, compute_dtype: Any, storage: Any) -> None:
    """Make a checkpoint that came quantized look like one that this run has quantized. Its codes stay as they are."""
    layers = packed_layers(model).values()
    packed = {id(layer.weight) for layer in layers}
    for parameter in model.parameters():
        if id(parameter) not in packed:  # transformers leaves these as they were stored, whatever it is asked for
            parameter.data = parameter.data.to(compute_dtype)
    for layer in layers:
        layer.weight.data = layer.weight.data.flatten().view(storage)[:, None]  # the same bytes: [n, 1]
        layer.weight.quant_storage = layer.quant_storage = storage
        layer.weight.quant_state.dtype = layer.compute_dtype = compute_dtype


def unpacking(traits: ModelTraits | None) -> Any:
    """Return the config that unpacks a checkpoint in fp8 or mxfp4. On a GPU it would stay packed, and not train."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    method = traits.stored_as.method if traits and traits.stored_as else None
    if method == "fp8":
        return FineGrainedFP8Config(dequantize=True)
    if method == "mxfp4":
        return Mxfp4Config(dequantize=True)
    return None
