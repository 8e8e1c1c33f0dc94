"""Hide the libraries' messages that say nothing about the user's run. A message that can mean a wrong result is shown."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator

from labkit.errors import UserError

_KNOWN = {
    "torchao": r"Failed to load .*\.so|Skipping import of cpp extensions",  # CUDA kernels, on a CPU
    "torch.utils._pytree": r"is an Enum subclass",
    "torch.distributed.tensor._redistribute": r"sequential all_(gather|reduce) operations",  # on a mesh of two axes
    "torch.distributed.run": r"master_addr is only used for static",
    "DeepSpeed": r"Setting (ds_)?accelerator to",
    "huggingface_hub.utils._http": r"You are sending unauthenticated requests",
    "transformers.trainer_utils": r"The tokenizer has new PAD/BOS/EOS tokens",  # it copies them into the config
    "bitsandbytes.backends.cpu.ops": r"Failed to load CPU gemm_4bit_forward",
    "kernels._internals.hf_hub": r"Skipping publisher trust check for 'kernels-community/quantization-bitsandbytes'",  # the same
}
_WARNINGS = (
    "IProgress not found",
    r"`torch.distributed.\w+` is deprecated",  # about DeepSpeed's calls
    "Slicing a flattened dim from root mesh",  # about accelerate's
)
# In a student's script, each of these can mean a wrong result. Our trainers have ruled that out before they start.
_OTHER_ACCUMULATION = "Gradient accumulation steps mismatch"
_OTHER_BATCH = "do not match the ones in the `trainer_state.json`"  # a resumed run keeps its global batch
_LONE_CHECKPOINT = "torch.distributed is disabled, unavailable or uninitialized"


def _keep(record: logging.LogRecord) -> bool:
    return not re.search(_KNOWN[record.name], record.getMessage())


# What the same libraries, and torchrun, print in a process that has no labkit in it.
_LINES = re.compile(
    "|".join([*_KNOWN.values(), *_WARNINGS, r"torch/distributed/run\.py:\d+\] *(\**|Setting OMP_NUM_THREADS.*)$"])
    + r"|^\[Gloo\] Rank \d+ is connected|find_unused_parameters=True was specified"  # the Trainer's own default
)


def without_known_lines(text: str) -> str:
    """Remove the harmless lines from a script's output.

    A Python warning is removed with the line of source below it.
    """
    kept = []
    after_warning = False
    for line in text.splitlines(keepends=True):
        is_known = bool(_LINES.search(line.rstrip()))
        if not is_known and not (after_warning and line.startswith("  ")):
            kept.append(line)
        after_warning = is_known and "Warning: " in line
    return "".join(kept)


def _is_about_the_run(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in (_OTHER_ACCUMULATION, _OTHER_BATCH))


def hush(*, in_our_trainer: bool = False) -> None:
    """Drop the warnings that are listed above."""
    for name in _KNOWN:
        logging.getLogger(name).addFilter(_keep)
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    if in_our_trainer:
        for name in ("accelerate.accelerator", "transformers.trainer_utils"):
            logging.getLogger(name).addFilter(_is_about_the_run)
        warnings.filterwarnings("ignore", message=_LONE_CHECKPOINT)


def quieten_hugging_face() -> None:
    """Turn off transformers' progress bars, unless the user has asked for its messages. Its warnings stay on."""
    import transformers

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def reports_after_success() -> Iterator[None]:
    """Delay transformers' report on loading a model until the block ends.

    If the block raises `UserError`, the report is dropped, because the error says the same in one sentence.
    """
    logger = logging.getLogger("transformers.modeling_utils")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    logger.addFilter(hold)
    try:
        yield
    except UserError:
        held.clear()
        raise
    finally:
        logger.removeFilter(hold)
        for record in held:
            logger.handle(record)


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send all standard output to standard error, even that of gloo and NCCL, so that `--json` prints only JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
