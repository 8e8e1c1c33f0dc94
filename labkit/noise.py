"""Silence the warnings that the libraries print on import, which say nothing about the user's run."""

from __future__ import annotations

import logging
import re
import warnings

_KNOWN = {
    "torchao": r"Failed to load .*\.so|Skipping import of cpp extensions",  # CUDA kernels, on a CPU
    "torch.utils._pytree": r"is an Enum subclass",
    "DeepSpeed": r"Setting (ds_)?accelerator to",
    "accelerate.accelerator": r"Gradient accumulation steps mismatch",  # the Trainer accumulates by itself
    "bitsandbytes.backends.cpu.ops": r"Failed to load CPU gemm_4bit_forward",
}
_WARNINGS = (
    "IProgress not found",
    r"`torch.distributed.\w+` is deprecated",  # about DeepSpeed's calls
    "Slicing a flattened dim from root mesh",  # about accelerate's
    "Found .* non-floating frozen Params4bit",  # labkit.sft says this itself, with the counts
)


def _keep(record: logging.LogRecord) -> bool:
    return not re.search(_KNOWN[record.name], record.getMessage())


def hush() -> None:
    for name in _KNOWN:
        logging.getLogger(name).addFilter(_keep)
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message=message)
