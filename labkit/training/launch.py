"""What the launcher asked for, read from its variables and its command line. Imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

import psutil

from labkit.errors import UserError


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if leads():
        print(text, flush=True)


def deepspeed_config() -> dict[str, Any]:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path == "none":
        return {"zero_optimization": {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))}}
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is not JSON that accelerate can read ({error}).") from None


def strategy() -> str:
    if flag("ACCELERATE_USE_DEEPSPEED"):
        stage = deepspeed_config().get("zero_optimization", {}).get("stage", 0)
        return f"zero{os.environ.get('ACCELERATE_DEEPSPEED_ZERO_STAGE', '2') if stage == 'auto' else stage}"
    if world_size() == 1:
        return "single"
    if not flag("ACCELERATE_USE_FSDP"):
        return "ddp"
    if os.environ.get("FSDP_VERSION") != "2":
        return "fsdp1"
    return "hsdp" if int(os.environ.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "1")) > 1 else "fsdp2"


def shard_size() -> int:
    """The ranks that share one copy of the weights."""
    name = strategy()
    if name == "hsdp":
        return int(os.environ["PARALLELISM_CONFIG_DP_SHARD_SIZE"])
    if name == "fsdp1" and "NO_SHARD" in os.environ.get("FSDP_SHARDING_STRATEGY", ""):
        return 1
    return world_size() if name in ("fsdp1", "fsdp2", "zero3") else 1


def launcher_options() -> dict[str, str]:
    """The options of the `accelerate launch` that started this process, if one did. It tells its ranks little."""
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        if "ACCELERATE_MIXED_PRECISION" in os.environ and any("accelerate" in word for word in words[:3]):
            words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
            pairs = itertools.pairwise(words)
            return {name[2:].replace("-", "_"): value for name, value in pairs if name.startswith("--")}
    return {}
