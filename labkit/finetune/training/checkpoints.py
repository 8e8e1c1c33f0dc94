"""A run's checkpoints: seal them, tell a whole one from a damaged one, and delete old ones. Imports no torch.

While a checkpoint is written, it holds the file `.saving`. Once every rank has finished, it gets its seal, `labkit.json`,
which lists each file with its size and its hash. Only a checkpoint that was never finished is deleted unasked.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from labkit import files, formats
from labkit.errors import UserError
from labkit.finetune.training import unlisted_checkpoints

SEAL = "labkit.json"
SHARDED_WEIGHTS = "pytorch_model_fsdp_0"  # in a checkpoint of FSDP2, or of tensor parallelism
_SAVING = ".saving"
# Resuming needs these files, and using the model does not.
_TRAINING_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state|trainer_state|training_args|history|global_step")


class Damaged(UserError):
    """A seal that cannot be read."""


def _by_step(run: Path) -> list[Path]:
    steps = {path: path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def sealed(folder: Path) -> list[Path]:
    """The checkpoints whose saving was finished, oldest first. `folder` is a run, or one checkpoint."""
    return [path for path in [folder, *_by_step(folder)] if (path / SEAL).is_file()]


# Saving


def begin(checkpoint: Path) -> None:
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
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}


def _hashes(checkpoint: Path, names: list[str]) -> dict[str, str]:
    """One core hashes about a gigabyte a second, so each file gets a thread."""

    def hash_of(name: str) -> str:
        with (checkpoint / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(hash_of, names), strict=True))


def prune(run: Path, keep: int, best: Path | None) -> None:
    """Delete all but the newest `keep` whole checkpoints and the `best` one."""
    whole = [path for path in sealed(run) if damage(path, reads_files=False) is None]
    for old in whole[:-keep]:
        if old != best:
            begin(old)  # in this order, a kill leaves a checkpoint that is whole, or one that is known to be unfinished
            (old / SEAL).unlink()
            shutil.rmtree(old)


# Reading


def read_seal(checkpoint: Path) -> dict[str, Any]:
    try:
        found = dict(json.loads((checkpoint / SEAL).read_bytes()))
        version = int(found["format_version"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{checkpoint / SEAL} is damaged: use another checkpoint.") from None
    if version > formats.CHECKPOINT:
        raise UserError(f"{checkpoint} was written by a newer labkit: upgrade to resume it.")
    return found


def damage(checkpoint: Path, *, only_the_model: bool = False, reads_files: bool = True) -> str | None:
    """What is wrong with a sealed checkpoint, or None if it is whole. Without `reads_files`, only sizes are compared."""
    try:
        contents = read_seal(checkpoint)
    except Damaged:
        return f"{SEAL} cannot be read"
    if "files" not in contents:
        return None if only_the_model else unlisted_checkpoints.damage(checkpoint, contents)

    listed = contents["files"]
    if only_the_model:
        listed = {name: entry for name, entry in listed.items() if not _TRAINING_STATE.match(name)}
    sizes = file_sizes(checkpoint)
    for name, entry in listed.items():
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != entry["bytes"]:
            return f"{name} has {sizes[name]:,} bytes, and was saved with {entry['bytes']:,}"
    if reads_files:
        for name, found in _hashes(checkpoint, list(listed)).items():
            if found != listed[name]["sha256"]:
                return f"{name} has changed since it was saved"
    return None


def newest_whole(folder: Path) -> Path | None:
    """The checkpoint to resume from. `folder` is a run, or one checkpoint. None if it has no sealed checkpoint."""
    problems = []
    for checkpoint in reversed(sealed(folder)):
        if problem := damage(checkpoint):
            problems.append(f"{checkpoint} is damaged: {problem}.")
            continue
        for sentence in problems:
            print(f"{sentence} The run goes on from an earlier checkpoint.", file=sys.stderr, flush=True)
        return checkpoint
    if problems:
        raise UserError(
            f"{problems[0]} {folder} has no whole checkpoint to resume from: restore that file, name another "
            "checkpoint with --resume, or start again in another --output-dir."
        )
    return None


def make_way(run: Path, start: Path | None) -> None:
    """Clear the names that a run will need when it goes on from `start`, which is the newest whole checkpoint."""
    found = _by_step(run)
    later = found[found.index(start) + 1 :] if start in found else found
    for path in found:
        is_sealed = (path / SEAL).is_file()
        if not is_sealed and (path / _SAVING).exists():
            shutil.rmtree(path)  # a kill or a full disk cut its saving short
        elif path in later:
            if is_sealed:
                name, why = f"damaged-{path.name}", "is damaged"
            else:  # it may be another trainer's, and whole
                name, why = f"earlier-{path.name}", f"has no {SEAL}"
            aside = path.rename(files.free_name(path.with_name(name)))
            print(f"{path} {why}, so it is not used. It is kept as {aside}.", file=sys.stderr, flush=True)
