"""Check the software that training on a GPU needs: the driver, torch's build, and Triton's compiler."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from labkit import machine
from labkit.kernel_support import has_bf16

# The oldest Linux driver for each major version of CUDA, from the CUDA Toolkit's release notes.
_DRIVER_FOR_CUDA = {"11": 450, "12": 525, "13": 580}


def driver_version() -> str | None:
    if cards := machine.cards_of_driver():
        return cards[0]["driver"]
    with contextlib.suppress(OSError):
        if found := re.search(r"\b\d{3}\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text()):
            return found[0]
    return None


def problems() -> list[str]:
    """Return the problems that would stop a run on this machine's GPUs. A machine without a GPU has none."""
    with warnings.catch_warnings(action="ignore"):  # torch says the same, at more length
        if not machine.card_count():
            return _why_cards_are_unusable()
        return _cards_without_kernels() + _what_triton_lacks()


def remarks() -> list[str]:
    """Return what changes how the course runs on this machine, but does not stop it."""
    found = []
    if (card := machine.capability()) and not has_bf16(card):
        found.append("this card has no bf16, so labkit.sft trains in fp16 with loss scaling.")
    if _cards_are_hidden() and machine.cards_of_driver():
        found.append("CUDA_VISIBLE_DEVICES hides the cards, as it does in a notebook at the cpu tier.")
    for library in ("deepspeed", "bitsandbytes"):
        if not machine.is_installed(library):
            found.append(f"{library} is not installed, so the labs skip their parts that need it.")
    return found


def _cards_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] in ("", "-1")


def _why_cards_are_unusable() -> list[str]:
    # `device_count` asks the driver, and so counts cards that CUDA cannot start.
    if _cards_are_hidden() or not (torch.cuda.device_count() or machine.cards_of_driver()):
        return []
    cuda = torch.version.cuda
    if cuda is None and not torch.cuda.device_count():
        return [f"there is a GPU, and torch {torch.__version__} is built for CPUs: install a build for CUDA."]

    driver = driver_version()
    needed = _DRIVER_FOR_CUDA.get(str(cuda).partition(".")[0])
    has = f"the NVIDIA driver {driver}" if driver else "the NVIDIA driver"
    if driver and needed and int(driver.partition(".")[0]) >= needed:
        return [f"CUDA cannot start, though {has} is new enough: if it was just updated, restart the machine."]
    needs = f"CUDA {cuda}, which needs driver {needed} or later" if needed else "a newer CUDA"
    return [
        f"torch cannot use the GPU, because {has} is too old: this torch is built for {needs}. "
        "Update the driver, or install a build of torch for an older CUDA. Until then, all runs on the CPU."
    ]


def _cards_without_kernels() -> list[str]:
    built_for = [int(found) for name in torch.cuda.get_arch_list() for found in re.findall(r"^sm_(\d+)", name)]
    card = machine.capability()
    if card is None or not built_for or 10 * card[0] + card[1] >= min(built_for):
        return []
    return [
        f"this card is SM {card[0]}.{card[1]}, and torch {torch.__version__} has kernels only from "
        f"SM {min(built_for) / 10}: install a build of torch for CUDA 12.6."
    ]


def _what_triton_lacks() -> list[str]:
    """Check for a C compiler and Python's headers. TRL's loss is a Triton kernel, and Triton needs both to build it."""
    found = []
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "gcc", "clang")):
        found.append("there is no C compiler, which Triton needs on a GPU: install gcc (build-essential).")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        found.append("the Python headers (Python.h) are missing, which Triton needs on a GPU: install python3-dev.")
    return found
