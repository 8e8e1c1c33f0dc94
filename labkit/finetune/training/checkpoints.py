"""Seal a run's checkpoints, open them, tell a whole one from a damaged one, and delete old ones. Imports no torch.

While a checkpoint is being written, it holds the file `.saving`. Once every rank has finished, it gets its seal,
`labkit.json`, which lists each file with its size and hash. Only an unfinished checkpoint is ever deleted unasked.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit import files, formats
from labkit.errors import UserError
from labkit.finetune.training.preparation import STANDARD, Preparation

SEAL = "labkit.json"
SHARDED_WEIGHTS = "pytorch_model_fsdp_0"  # the weights' folder, under FSDP2 and under tensor parallelism
HISTORY = "history.json"  # the expert loop's record of its steps
_SAVING = ".saving"
# Resuming needs these files, but using the model does not.
_TRAINING_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state|trainer_state|training_args|history|global_step")


class Damaged(UserError):
    """A checkpoint's seal cannot be read."""


def _by_step(run: Path) -> list[Path]:
    steps = {path: path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*")}
    numbered = [path for path, step in steps.items() if step.isdigit()]
    return sorted(numbered, key=lambda path: int(steps[path]))


def sealed(folder: Path) -> list[Path]:
    """Return the checkpoints whose saving was finished, oldest first. `folder` is a run, or one checkpoint."""
    return [path for path in [folder, *_by_step(folder)] if (path / SEAL).is_file()]


# Saving


def begin(checkpoint: Path) -> None:
    """Make the checkpoint's folder, and mark it as unfinished."""
    checkpoint.mkdir(exist_ok=True)
    (checkpoint / _SAVING).touch()


def seal(checkpoint: Path, contents: dict[str, Any]) -> None:
    """Mark the checkpoint as complete. Every rank must have finished writing its part."""
    sizes = {name: size for name, size in file_sizes(checkpoint).items() if name not in (_SAVING, SEAL)}
    hashes = _hashes(checkpoint, list(sizes))
    listed = {name: {"bytes": size, "sha256": hashes[name]} for name, size in sizes.items()}
    document = {"format_version": formats.CHECKPOINT, **contents, "files": listed}
    files.write_atomic(checkpoint / SEAL, json.dumps(document, indent=1))
    (checkpoint / _SAVING).unlink(missing_ok=True)


def file_sizes(folder: Path) -> dict[str, int]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths}


def _hashes(checkpoint: Path, names: list[str]) -> dict[str, str]:
    """Return each file's SHA-256. One core hashes about a gigabyte a second, so each file gets a thread."""

    def hash_of(name: str) -> str:
        with (checkpoint / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(hash_of, names), strict=True))


# Reading


def read_seal(checkpoint: Path) -> dict[str, Any]:
    try:
        found = dict(json.loads((checkpoint / SEAL).read_bytes()))
        version = int(found["format_version"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{checkpoint / SEAL} is damaged: use another checkpoint.") from None
    if version > formats.CHECKPOINT:
        raise UserError(f"{checkpoint} was written by a newer labkit: upgrade labkit to use it.")
    return found


@dataclass
class Checkpoint:
    """A sealed checkpoint, opened for reading."""

    path: Path
    seal: dict[str, Any]

    def damage(self, *, only_the_model: bool = False, reads_files: bool = True) -> str | None:
        """Return what is wrong with the files, or None. Without `reads_files`, only their sizes are compared."""
        listed = self.seal["files"]
        if only_the_model:
            listed = {name: entry for name, entry in listed.items() if not _TRAINING_STATE.match(name)}
        sizes = file_sizes(self.path)
        for name, entry in listed.items():
            if name not in sizes:
                return f"{name} is missing"
            if sizes[name] != entry["bytes"]:
                return f"{name} has {sizes[name]:,} bytes, but was saved with {entry['bytes']:,}"
        if reads_files:
            for name, found in _hashes(self.path, list(listed)).items():
                if found != listed[name]["sha256"]:
                    return f"{name} has changed since it was saved"
        return None

    @property
    def config_folder(self) -> Path:
        """Return the folder that holds the tokenizer's files and the adapter's config."""
        return self.path

    def adapter_config(self, model: Any) -> Any:
        """Return PEFT's config for the adapter that was trained on `model`."""
        import peft

        config = peft.LoraConfig.from_pretrained(self.config_folder)
        config.inference_mode = False  # so that `requires_grad` shows which weights the run has trained
        return config

    def load_tensors(self, state: dict[str, dict[str, Any]]) -> None:
        """Fill `state` in place from the expert loop's files. Each entry holds a `weight`, and may hold its moments."""
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp

        dcp.load(state, checkpoint_id=self.path, no_dist=not dist.is_initialized())

    def history(self) -> list[dict[str, float]]:
        """Return the expert loop's record of each step so far."""
        return json.loads((self.path / HISTORY).read_text())


class Opener:
    """Opens what a run has stored. The command line passes in `migrate`'s subclass, which opens every version."""

    def checkpoint(self, path: Path) -> Checkpoint:
        return Checkpoint(path, read_seal(path))

    def report(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return a stored report as this package writes it."""
        return stored

    def preparation(self, name: str) -> Preparation:
        """Return the preparation that a seal or a report names."""
        if name != STANDARD.name:
            raise UserError(f"This labkit cannot prepare rows in the way {name!r}: upgrade labkit to resume this run.")
        return STANDARD


def _damage(path: Path, opener: Opener, *, reads_files: bool) -> str | None:
    try:
        return opener.checkpoint(path).damage(reads_files=reads_files)
    except Damaged:
        return f"{SEAL} cannot be read"


def newest_whole(folder: Path, opener: Opener) -> Path | None:
    """Return the checkpoint to resume from, or None if none is sealed. `folder` is a run, or one checkpoint."""
    problems = []
    for checkpoint in reversed(sealed(folder)):
        if problem := _damage(checkpoint, opener, reads_files=True):
            problems.append(f"{checkpoint} is damaged: {problem}.")
            continue
        for sentence in problems:
            print(f"{sentence} The run continues from an earlier checkpoint.", file=sys.stderr, flush=True)
        return checkpoint
    if problems:
        raise UserError(
            f"{problems[0]} {folder} has no whole checkpoint to resume from: restore that file, name another "
            "checkpoint with --resume, or start again in another --output-dir."
        )
    return None


# Removing


def prune(run: Path, keep: int, best: Path | None, opener: Opener) -> None:
    """Delete all whole checkpoints except the newest `keep` and the `best` one."""
    whole = [path for path in sealed(run) if _damage(path, opener, reads_files=False) is None]
    for old in whole[:-keep]:
        if old != best:
            # In this order, a kill leaves either a whole checkpoint or one that is marked as unfinished.
            begin(old)
            (old / SEAL).unlink()
            shutil.rmtree(old)


def make_way(run: Path, start: Path | None) -> None:
    """Free the names of the checkpoints that a run will save when it continues from `start`."""
    found = _by_step(run)
    later = found[found.index(start) + 1 :] if start in found else found
    for path in found:
        is_sealed = (path / SEAL).is_file()
        if not is_sealed and (path / _SAVING).exists():
            shutil.rmtree(path)  # a kill or a full disk interrupted its saving
        elif path in later and is_sealed:  # `start` is the newest whole one
            _set_aside(path, "damaged", "is damaged")
        elif path in later:  # it may be whole, and belong to another trainer
            _set_aside(path, "earlier", f"has no {SEAL}")


def _set_aside(path: Path, prefix: str, reason: str) -> None:
    aside = path.rename(files.free_name(path.with_name(f"{prefix}-{path.name}")))
    print(f"{path} {reason}, so it is not used. It is kept as {aside}.", file=sys.stderr, flush=True)
