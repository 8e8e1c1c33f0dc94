"""Each card's memory, generation, and its maker's figures for speed. docs/speed.md has the sources."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from labkit.errors import UserError, did_you_mean


class Card(NamedTuple):
    """One model of GPU. Its FLOPs are for dense matrices, summed in fp32. Data sheets often print twice as many."""

    gibibytes: float  # the maker's nominal size, less what error correction takes where it is on by default
    capability: tuple[int, int]  # its SM version, from developer.nvidia.com/cuda-gpus
    fp32_tflops: float  # without TF32, which PyTorch leaves off
    half_tflops: float  # in bf16, or in fp16 on a card that has no bf16
    fp8_tflops: float | None
    memory_gb_per_s: float
    link_gb_per_s: float  # to the other cards of its node, in one direction: NVLink, or else PCIe
    host_gb_per_s: float  # PCIe, in one direction
    network_gbps: float  # gigabits a second that we assume for a node of these cards
    is_geforce: bool = False

    @property
    def has_hbm(self) -> bool:
        """Return whether its memory is HBM, as on the largest data-centre cards. All other cards have GDDR."""
        return self.capability in ((7, 0), (8, 0)) or self.capability[0] in (9, 10)

    def peak_flops(self, precision: str) -> float:
        return 1e12 * (self.fp32_tflops if precision == "fp32" else self.half_tflops)


# Where a card comes in two forms, this is the SXM one, with NVLink.
# fmt: off
CARDS = {
    #                  GiB   SM       fp32   half   fp8    memory link host network
    "T4":         Card(15,   (7, 5),  8.1,   65,    None,  320,   16,  16,  100),
    "L4":         Card(22.5, (8, 9),  30.3,  121,   242,   300,   32,  32,  100),
    "A10G":       Card(22.5, (8, 6),  35,    70,    None,  600,   32,  32,  100),
    "RTX-3090":   Card(24,   (8, 6),  35.6,  71,    None,  936,   32,  32,  100, is_geforce=True),
    "RTX-4090":   Card(24,   (8, 9),  82.6,  165.2, 330.3, 1008,  32,  32,  100, is_geforce=True),
    "RTX-5090":   Card(32,   (12, 0), 104.8, 209.5, 419,   1792,  64,  64,  100, is_geforce=True),
    "V100-16GB":  Card(16,   (7, 0),  15.7,  125,   None,  900,   150, 16,  400),
    "V100":       Card(32,   (7, 0),  15.7,  125,   None,  900,   150, 16,  400),
    "A100-40GB":  Card(40,   (8, 0),  19.5,  312,   None,  1555,  300, 32,  1600),
    "L40S":       Card(45,   (8, 9),  91.6,  362,   733,   864,   32,  32,  100),
    "A6000":      Card(48,   (8, 6),  38.7,  154.8, None,  768,   32,  32,  100),
    "A100-80GB":  Card(80,   (8, 0),  19.5,  312,   None,  2039,  300, 32,  1600),
    "H100":       Card(79.6, (9, 0),  67,    989,   1979,  3350,  450, 64,  3200),
    "H200":       Card(140,  (9, 0),  67,    989,   1979,  4800,  450, 64,  3200),
    "B200":       Card(179,  (10, 0), 80,    2250,  4500,  8000,  900, 64,  3200),
    "B300":       Card(268,  (10, 3), 80,    2250,  4500,  8000,  900, 64,  3200),
}
# fmt: on
_ALIASES = {
    "a100": "A100-80GB",
    "h10080gb": "H100",
    "v10032gb": "V100",
    "3090": "RTX-3090",
    "4090": "RTX-4090",
    "5090": "RTX-5090",
}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\W_]", "", name.lower())


@functools.cache
def name_of(gpu: str | float | None) -> str | None:
    """Return a card's name as `CARDS` spells it, or None for a memory size such as 24GB."""
    wanted = _plain(_ALIASES.get(_plain(str(gpu)), str(gpu)))
    return next((name for name in CARDS if _plain(name) == wanted), None)


def named(gpu: str | float | None) -> Card | None:
    return CARDS.get(name_of(gpu) or "")


def recognise(device_name: str, memory_bytes: int) -> str | None:
    """Return our name for what CUDA calls a card, such as "NVIDIA A100-SXM4-80GB".

    Return None for a variant whose figures differ from ours, such as a PCIe H100 or a MIG slice.
    """
    words = re.split(r"[\s-]+", device_name.upper())
    if {"PCIE", "NVL", "MIG", "LAPTOP", "TI", "D"} & set(words):
        return None
    for name, card in CARDS.items():
        model = name.removeprefix("RTX-").partition("-")[0]
        if model in words and abs(memory_bytes / 2**30 / card.gibibytes - 1) < 0.1:
            return name
    return None


def capability_of(gpu: str | float | None) -> tuple[int, int] | None:
    """Return the card's SM version, or None for a memory size, which does not tell the card's generation."""
    card = named(gpu)
    return card.capability if card else None


def bytes_in(size: str | float, *, most: float) -> int | None:
    """Return the bytes in a size such as 24, 24GB or 22.5GiB. Return None above `most` GB, and for other text."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(g|gb|gib)?", str(size).strip().lower())
    if not found or not 0 < float(found[1]) <= most:
        return None
    return round(float(found[1]) * (2**30 if found[2] == "gib" else 1e9))


def memory_of(gpu: str | float) -> int:
    """Return the bytes of memory, for a card's name or a size."""
    if card := named(gpu):
        return round(card.gibibytes * 2**30)
    if size := bytes_in(gpu, most=2000):
        return size
    raise UserError(
        f"The GPU {gpu!r} is not a size such as 24GB, or one of {', '.join(CARDS)}{did_you_mean(str(gpu), CARDS)}."
    )
