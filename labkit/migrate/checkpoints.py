"""Open the checkpoints and reports of earlier releases, as if they had today's format.

Version 1 of the checkpoint format is labkit 0.1.0's, and version 2 is 0.2.0's. Each has a step that upgrades its
seal, and a class that reads the files which it laid out differently. All of this happens in memory and writes nothing.
So the original stays as it is, its folder may be read-only, and any number of ranks can open it at once.
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Any

from labkit import rules
from labkit.finetune.training import checkpoints
from labkit.finetune.training.checkpoints import Checkpoint
from labkit.finetune.training.preparation import Preparation
from labkit.migrate import preparations


class Opener(checkpoints.Opener):
    """Opens the runs of every release. The command line hands one to the trainers, to `merge` and to `chat`."""

    def checkpoint(self, path: Path) -> Checkpoint:
        seal = checkpoints.read_seal(path)
        stored_as = Checkpoint if "files" in seal else _Version2
        if seal["format_version"] == 1:
            stored_as = _Version1
        for version, step in enumerate([from_version_1, from_version_2], start=1):
            if seal["format_version"] == version:
                seal = step(seal) | {"format_version": version + 1}
        return stored_as(path, seal)

    def report(self, stored: dict[str, Any]) -> dict[str, Any]:
        data = stored["data"]
        name = data.get("preparation") or _preparation_of(data.get("masks", "v1")).name
        return stored | {"options": _with_tidy_targets(stored["options"]), "data": data | {"preparation": name}}

    def preparation(self, name: str) -> Preparation:
        return preparations.BY_NAME.get(name) or super().preparation(name)


# Version 2 to version 3


def from_version_2(seal: dict[str, Any]) -> dict[str, Any]:
    """Name the run's preparation, in place of its masks and its packer."""
    preparation = _preparation_of(seal.get("masks"))
    kept = {key: value for key, value in seal.items() if key not in ("masks", "packer")}
    return kept | {"preparation": preparation.name}


def _preparation_of(masks: str | None) -> Preparation:
    """Return the preparation of the release that began a run. 0.2.0 kept the masks of a run that 0.1.0 had begun."""
    return preparations.OF_0_1_0 if masks == "v1" else preparations.OF_0_2_0


class _Version2(Checkpoint):
    """Its seal lists no files. The strategy says which files must exist, and each file shows if it was cut short."""

    def damage(self, *, only_the_model: bool = False, reads_files: bool = True) -> str | None:
        if only_the_model:
            return None  # loading the model will find a file that is missing or cut short
        for patterns in self.needed_files():
            if not any(any(self.path.glob(pattern)) for pattern in patterns):
                return f"{patterns[0]} is missing"
        for path in sorted(self.path.rglob("*")):
            try:
                problem = _damage_of_file(path)
            except Exception:  # each file's reader has errors of its own
                problem = f"{path.name} cannot be read"
            if problem:
                return problem
        return None

    def needed_files(self) -> list[tuple[str, ...]]:
        """Return a tuple of patterns for each file that resuming needs. One pattern of each tuple must match."""
        strategy = str(self.seal.get("strategy"))
        if strategy == "ep":
            return [(".metadata",), (checkpoints.HISTORY,)]

        ranks = range(self.seal.get("world_size", 1))
        needed: list[tuple[str, ...]] = [("trainer_state.json",)]
        needed += [(f"rng_state_{rank}.pth", "rng_state.pth") for rank in ranks]
        if strategy.startswith("zero"):
            needed += [("latest",), ("global_step*/*model_states.pt",)]
            if strategy != "zero0":
                needed += [(f"global_step*/*rank_{rank}_mp*optim_states.pt",) for rank in ranks]
            return needed
        needed.append(("scheduler.pt",))
        needed.append(("optimizer.pt", "optimizer.bin", "optimizer_0/.metadata"))
        needed.append(("*.safetensors", "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0/.metadata"))
        if self.seal.get("precision") == "fp16":
            needed.append(("scaler.pt",))
        return needed


def _damage_of_file(path: Path) -> str | None:
    """Return what is wrong with one file, or None. The reader of a damaged file may also raise an error."""
    if path.suffix in (".pt", ".pth", ".bin") and not zipfile.is_zipfile(path):  # torch.save writes a zip archive
        return f"{path.name} was cut short"
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "numpy"):
            return None
    if path.suffix == ".json":
        document = json.loads(path.read_bytes())
        parts = document["weight_map"].values() if path.name.endswith(".index.json") else []
        for part in parts:
            if not path.with_name(part).is_file():
                return f"{part} is missing"
    if path.name == ".metadata":
        return _damage_of_shards(path.parent)
    return None


def _damage_of_shards(folder: Path) -> str | None:
    """Compare torch.distributed.checkpoint's files with its metadata, which says where each tensor is stored."""
    from torch.distributed.checkpoint import FileSystemReader

    for place in FileSystemReader(folder).read_metadata().storage_data.values():
        shard = folder / place.relative_path
        if not shard.is_file():
            return f"{folder.name}/{shard.name} is missing"
        if shard.stat().st_size < place.offset + place.length:
            return f"{folder.name}/{shard.name} was cut short"
    return None


# Version 1 to version 2


def from_version_1(seal: dict[str, Any]) -> dict[str, Any]:
    """Record that the run had no validation, and that it used the masks and the packer of 0.1.0."""
    added: dict[str, Any] = {"masks": "v1", "packer": "v1", "eval_losses": [], "eval_sha256": None}
    return _with_tidy_targets(seal) | added


def _with_tidy_targets(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the spaces from --lora-targets, which 0.1.0 stored as the user had typed it."""
    if not flags.get("lora_targets"):
        return flags
    return flags | {"lora_targets": ",".join(rules.LORA_TARGETS.check(flags["lora_targets"])) or None}


class _Version1(_Version2):
    """A sharded checkpoint held only tensors. In the expert loop, each EP rank saved all its state in one file."""

    def needed_files(self) -> list[tuple[str, ...]]:
        if self.seal["strategy"] == "ep":
            return [(f"ep-rank-{rank}.pt",) for rank in range(self.seal["ep_size"])]
        return super().needed_files()

    @property
    def config_folder(self) -> Path:
        final = self.path.parent / "final"
        has_own = (self.path / "tokenizer_config.json").is_file()
        return final if final.is_dir() and not has_own else self.path

    def adapter_config(self, model: Any) -> Any:
        from labkit.finetune.models import adapters

        seal = self.seal  # 0.1.0 had no other settings of an adapter than these flags
        targets = rules.LORA_TARGETS.check(seal["lora_targets"])
        return adapters.lora_config(model, seal["variant"], seal["lora_rank"], seal["lora_alpha"], targets)

    def load_tensors(self, state: dict[str, dict[str, Any]]) -> None:
        saved_by = {}
        # The optimizer numbered the parameters in the model's order. A resumed run's `state` has that order too.
        for number, (key, tensors) in enumerate(state.items()):
            owner, name = "ep_rank_0", key  # every rank saved the dense weights
            if key.startswith("ep_rank_"):
                owner, name = key.split(".", 1)
            if owner not in saved_by:
                saved_by[owner] = self._file_of(int(owner.removeprefix("ep_rank_")))
            saved = saved_by[owner]
            for part, tensor in tensors.items():
                tensor.copy_(saved["model"][name] if part == "weight" else saved["optimizer"]["state"][number][part])

    def history(self) -> list[dict[str, float]]:
        return self._file_of(0)["history"]

    def _file_of(self, ep_rank: int) -> dict[str, Any]:
        """Map one EP rank's file into memory. Only the tensors that are used are read from the disk."""
        import torch

        return torch.load(self.path / f"ep-rank-{ep_rank}.pt", map_location="cpu", weights_only=True, mmap=True)
