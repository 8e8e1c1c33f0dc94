"""Find out which hardware and which libraries this machine has."""

from __future__ import annotations

import importlib.util
import os
import platform
import subprocess
from importlib import metadata
from typing import Any

TIERS = ("cpu", "gpu", "cluster")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate")
_VISIBLE, _WERE_VISIBLE = "CUDA_VISIBLE_DEVICES", "LABKIT_HIDDEN_CARDS"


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


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def card_count() -> int:
    """Count the GPUs that torch can use. `device_count` alone also counts GPUs whose driver is too old."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def capability() -> tuple[int, int] | None:
    """Return the SM version of this rank's GPU, or None if there is no GPU."""
    import torch

    if not card_count():
        return None
    return torch.cuda.get_device_capability(int(os.environ.get("LOCAL_RANK", "0")) % card_count())


def cards_of_driver() -> list[dict[str, Any]]:
    """Return the GPUs that nvidia-smi lists. They include those that torch cannot use or cannot see."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
        rows = [[cell.strip() for cell in line.split(",")] for line in lines]
        return [{"name": name, "memory_bytes": int(mib) * 2**20, "driver": driver} for name, mib, driver in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def hide_cards() -> None:
    """Hide the GPUs from this process and its children. CUDA reads the variable only once, when it is first used."""
    if os.environ.get(_VISIBLE) != "":
        os.environ[_WERE_VISIBLE] = os.environ.get(_VISIBLE, "all")
        os.environ[_VISIBLE] = ""


def show_cards() -> bool:
    """Undo `hide_cards`, and say whether there was anything to undo."""
    were_visible = os.environ.pop(_WERE_VISIBLE, None)
    if were_visible == "all":
        os.environ.pop(_VISIBLE, None)
    elif were_visible is not None:
        os.environ[_VISIBLE] = were_visible
    return were_visible is not None


def choose_hub_kernels(*, wanted: bool = False) -> bool:
    """Decide whether transformers may download kernels from the Hub, and return the decision.

    On a GPU, transformers downloads them by default, and fails if it cannot reach the Hub. labkit allows the download
    only if it is `wanted`, or if the user has set transformers' own variable.
    """
    if wanted:
        os.environ["USE_HUB_KERNELS"] = "1"
    return os.environ.setdefault("USE_HUB_KERNELS", "0").lower() in ("1", "on", "yes", "true")


def hardware() -> dict[str, Any]:
    import psutil
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(card_count())]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [{"name": card.name, "memory_bytes": card.total_memory} for card in cards],
    }


def card_size() -> str | None:
    """Return the first GPU's memory in the form that the planner's `gpu` takes, or None if there is no GPU."""
    cards = hardware()["gpus"]
    return f"{cards[0]['memory_bytes'] / 1e9:.1f}GB" if cards else None


def why_not(tier: str, gpus: list[dict[str, Any]]) -> str | None:
    """Return the reason why these GPUs cannot run the tier, or None if they can."""
    # A card sold as 24 GB or 80 GB reports a little less.
    count, gigabytes = {"cpu": (0, 0), "gpu": (1, 24), "cluster": (2, 80)}[tier]
    fitting = count_with_memory(gpus, 0.95 * gigabytes * 1e9)
    if fitting >= count:
        return None
    return f"it needs {count} or more GPUs of {gigabytes} GB, and this machine has {fitting}"


def count_with_memory(gpus: list[dict[str, Any]], at_least: float) -> int:
    return len([card for card in gpus if card["memory_bytes"] >= at_least])


def describe() -> str:
    """Describe the hardware, the libraries, and the tiers that they can run, in a few lines."""
    found = hardware()
    if _WERE_VISIBLE in os.environ:  # the cpu tier has hidden them
        found["gpus"] = cards_of_driver()
    cards = ", ".join(f"{card['name']} ({card['memory_bytes'] / 1e9:.0f} GB)" for card in found["gpus"])
    lines = [
        f"{found['system']}, {found['cores']} cores, {found['memory_bytes'] / 1e9:.0f} GB, {cards or 'no GPU'}",
        ", ".join(f"{name} {version or 'missing'}" for name, version in versions().items()),
    ]
    for tier in TIERS:
        reason = why_not(tier, found["gpus"])
        lines.append(f"{tier + ' tier:':<14}{f'no, {reason}' if reason else 'yes'}")
    return "\n".join(lines)
