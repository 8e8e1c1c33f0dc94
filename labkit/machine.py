"""What this machine has."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Any

import psutil

TIERS = ("cpu", "gpu", "cluster")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def versions(names: tuple[str, ...] = ("labkit", *_LIBRARIES)) -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()} if "labkit" in names else {}
    for name in names:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def hardware() -> dict[str, Any]:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [{"name": card.name, "memory_bytes": card.total_memory} for card in cards],
    }


def card_size() -> str | None:
    """The first card's memory, as the planner's `gpu` takes it; None without a card."""
    cards = hardware()["gpus"]
    return f"{cards[0]['memory_bytes'] / 1e9:.1f}GB" if cards else None


def why_not(tier: str, gpus: list[dict[str, Any]]) -> str | None:
    """Why these cards cannot run the tier, or None if they can."""
    # A card sold as 24 GB or 80 GB reports a little less.
    count, gigabytes = {"cpu": (0, 0), "gpu": (1, 24), "cluster": (2, 80)}[tier]
    fitting = count_with_memory(gpus, 0.95 * gigabytes * 1e9)
    if fitting >= count:
        return None
    return f"it needs {count} or more GPUs of {gigabytes} GB, and this machine has {fitting}"


def count_with_memory(gpus: list[dict[str, Any]], at_least: float) -> int:
    return len([card for card in gpus if card["memory_bytes"] >= at_least])


def describe() -> str:
    """A few lines on the hardware, the libraries, and the tiers that they can run."""
    found = hardware()
    cards = ", ".join(f"{card['name']} ({card['memory_bytes'] / 1e9:.0f} GB)" for card in found["gpus"])
    lines = [
        f"{found['system']}, {found['cores']} cores, {found['memory_bytes'] / 1e9:.0f} GB, {cards or 'no GPU'}",
        ", ".join(f"{name} {version or 'missing'}" for name, version in versions().items()),
    ]
    for tier in TIERS:
        reason = why_not(tier, found["gpus"])
        lines.append(f"{tier + ' tier:':<14}{f'no, {reason}' if reason else 'yes'}")
    return "\n".join(lines)
