"""Keep what the libraries print, where it says nothing about the user's run, out of the user's way."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator

_KNOWN = {
    "torchao": r"Failed to load .*\.so|Skipping import of cpp extensions",  # CUDA kernels, on a CPU
    "torch.utils._pytree": r"is an Enum subclass",
    "torch.distributed.tensor._redistribute": r"sequential all_(gather|reduce) operations",  # on a mesh of two axes
    "torch.distributed.run": r"master_addr is only used for static",
    "DeepSpeed": r"Setting (ds_)?accelerator to",
    "accelerate.accelerator": r"Gradient accumulation steps mismatch",  # the Trainer accumulates by itself
    "bitsandbytes.backends.cpu.ops": r"Failed to load CPU gemm_4bit_forward",
    "kernels._internals.hf_hub": r"Skipping publisher trust check for 'kernels-community/quantization-bitsandbytes'",  # the same
}
_WARNINGS = (
    "IProgress not found",
    r"`torch.distributed.\w+` is deprecated",  # about DeepSpeed's calls
    "Slicing a flattened dim from root mesh",  # about accelerate's
    "Found .* non-floating frozen Params4bit",  # labkit.sft says this itself, with the counts
    "torch.distributed is disabled, unavailable or uninitialized",  # a checkpoint of one process
)


def _keep(record: logging.LogRecord) -> bool:
    return not re.search(_KNOWN[record.name], record.getMessage())


# What the same libraries, and torchrun, print in a process that has no labkit in it.
_LINES = re.compile(
    "|".join([*_KNOWN.values(), *_WARNINGS, r"torch/distributed/run\.py:\d+\] *(\**|Setting OMP_NUM_THREADS.*)$"])
    + r"|^\[Gloo\] Rank \d+ is connected|find_unused_parameters=True was specified"  # the Trainer's own default
)


def without_known_lines(text: str) -> str:
    """For the output of a student's script. A Python warning goes together with the line of source below it."""
    kept = []
    after_warning = False
    for line in text.splitlines(keepends=True):
        is_known = bool(_LINES.search(line.rstrip()))
        if not is_known and not (after_warning and line.startswith("  ")):
            kept.append(line)
        after_warning = is_known and "Warning: " in line
    return "".join(kept)


def hush() -> None:
    """Drop the warnings that are listed above."""
    for name in _KNOWN:
        logging.getLogger(name).addFilter(_keep)
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message=message)


def quieten_hugging_face() -> None:
    """No progress bars or advice from transformers and the Hub, unless the user asked for them."""
    import huggingface_hub
    import transformers

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        huggingface_hub.logging.set_verbosity_error()


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """gloo and NCCL write to file descriptor 1, which `--json` keeps for its one document."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
