"""What a card has: its memory, and its generation."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from labkit.errors import UserError, did_you_mean


class Card(NamedTuple):
    gibibytes: float  # the maker's nominal size, less what error correction takes where it is on by default
    capability: tuple[int, int]  # its SM version, from developer.nvidia.com/cuda-gpus


CARDS = {
    "T4": Card(15, (7, 5)),
    "L4": Card(22.5, (8, 9)),
    "A10G": Card(22.5, (8, 6)),
    "RTX-3090": Card(24, (8, 6)),
    "RTX-4090": Card(24, (8, 9)),
    "RTX-5090": Card(32, (12, 0)),
    "V100-16GB": Card(16, (7, 0)),
    "V100": Card(32, (7, 0)),
    "A100-40GB": Card(40, (8, 0)),
    "L40S": Card(45, (8, 9)),
    "A6000": Card(48, (8, 6)),
    "A100-80GB": Card(80, (8, 0)),
    "H100": Card(79.6, (9, 0)),
    "H200": Card(140, (9, 0)),
    "B200": Card(179, (10, 0)),
    "B300": Card(268, (10, 3)),
}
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
def _named(gpu: str) -> Card | None:
    wanted = _plain(_ALIASES.get(_plain(gpu), gpu))
    return next((card for name, card in CARDS.items() if _plain(name) == wanted), None)


def capability_of(gpu: str | float | None) -> tuple[int, int] | None:
    """None for a bare size, which says nothing of the card's generation."""
    card = _named(str(gpu))
    return card.capability if card else None


def bytes_in(size: str | float, *, most: float) -> int | None:
    """Of a size such as 24, 24GB or 22.5GiB, up to `most` of them. None for anything else."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(g|gb|gib)?", str(size).strip().lower())
    if not found or not 0 < float(found[1]) <= most:
        return None
    return round(float(found[1]) * (2**30 if found[2] == "gib" else 1e9))


def memory_of(gpu: str | float) -> int:
    """Bytes, for a card's name or a size."""
    if card := _named(str(gpu)):
        return round(card.gibibytes * 2**30)
    if size := bytes_in(gpu, most=2000):
        return size
    raise UserError(
        f"The GPU {gpu!r} is not a size such as 24GB, or one of {', '.join(CARDS)}{did_you_mean(str(gpu), CARDS)}."
    )
