"""How much memory a card has."""

from __future__ import annotations

import re

from labkit.errors import UserError, did_you_mean

# The makers' nominal sizes in GiB, less what error correction takes on the cards where it is on by default.
CARDS = {
    "T4": 15, "L4": 22.5, "A10G": 22.5, "RTX-3090": 24, "RTX-4090": 24, "RTX-5090": 32, "V100": 32, "A100-40GB": 40,
    "L40S": 45, "A6000": 48, "A100-80GB": 80, "H100": 79.6, "H200": 140, "B200": 179, "B300": 268,
}  # fmt: skip
_ALIASES = {"a100": "A100-80GB", "h10080gb": "H100", "3090": "RTX-3090", "4090": "RTX-4090", "5090": "RTX-5090"}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\W_]", "", name.lower())


def memory_of(gpu: str | float) -> int:
    """Bytes, for a card's name or a size such as 24, 24GB or 22.5GiB."""
    for name, gibibytes in CARDS.items():
        if _plain(name) == _plain(_ALIASES.get(_plain(str(gpu)), str(gpu))):
            return round(gibibytes * 2**30)
    size = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(g|gb|gib)?", str(gpu).strip().lower())
    if size and 0 < float(size[1]) <= 2000:
        return round(float(size[1]) * (2**30 if size[2] == "gib" else 1e9))
    raise UserError(
        f"The GPU {gpu!r} is not a size such as 24GB, or one of {', '.join(CARDS)}{did_you_mean(str(gpu), CARDS)}."
    )
