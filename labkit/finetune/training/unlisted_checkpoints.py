"""Tell whether a checkpoint of labkit 0.2.0 or earlier is whole. Its seal does not list its files.

The strategy says which files there must be, and each kind of file shows whether it was cut short.
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any


def damage(checkpoint: Path, seal: dict[str, Any]) -> str | None:
    for choices in _needed(seal):
        if not any(any(checkpoint.glob(pattern)) for pattern in choices):
            return f"{choices[0]} is missing"
    for path in sorted(checkpoint.rglob("*")):
        try:
            problem = _damage_of_file(path)
        except Exception:  # each reader has errors of its own
            problem = f"{path.name} cannot be read"
        if problem:
            return problem
    return None


def _needed(seal: dict[str, Any]) -> list[tuple[str, ...]]:
    """Each entry holds the patterns of which one must match a file."""
    strategy, ranks = seal.get("strategy"), range(seal.get("world_size", 1))
    if strategy == "ep" and seal["format_version"] == 1:
        return [(f"ep-rank-{rank}.pt",) for rank in range(seal["ep_size"])]
    if strategy == "ep":
        return [(".metadata",), ("history.json",)]

    needed: list[tuple[str, ...]] = [("trainer_state.json",)]
    needed += [(f"rng_state_{rank}.pth", "rng_state.pth") for rank in ranks]
    if str(strategy).startswith("zero"):
        needed += [("latest",), ("global_step*/*model_states.pt",)]
        if strategy != "zero0":
            needed += [(f"global_step*/*rank_{rank}_mp*optim_states.pt",) for rank in ranks]
        return needed
    needed += [("scheduler.pt",), ("optimizer.pt", "optimizer.bin", "optimizer_0/.metadata")]
    needed += [("*.safetensors", "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0/.metadata")]
    if seal.get("precision") == "fp16":
        needed.append(("scaler.pt",))
    return needed


def _damage_of_file(path: Path) -> str | None:
    """This may also raise, as the file's reader does."""
    if path.suffix in (".pt", ".pth", ".bin") and not zipfile.is_zipfile(path):  # torch.save writes a zip archive
        return f"{path.name} was cut short"
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "numpy"):
            return None
    if path.suffix == ".json":
        document = json.loads(path.read_bytes())
        parts = document["weight_map"].values() if path.name.endswith(".index.json") else []
        return next((f"{part} is missing" for part in parts if not path.with_name(part).is_file()), None)
    if path.name == ".metadata":
        return _damage_of_shards(path.parent)
    return None


def _damage_of_shards(folder: Path) -> str | None:
    """The metadata of torch.distributed.checkpoint says where in which file each tensor lies."""
    from torch.distributed.checkpoint import FileSystemReader

    for place in FileSystemReader(folder).read_metadata().storage_data.values():
        shard = folder / place.relative_path
        if not shard.is_file():
            return f"{folder.name}/{shard.name} is missing"
        if shard.stat().st_size < place.offset + place.length:
            return f"{folder.name}/{shard.name} was cut short"
    return None
