"""Know a whole checkpoint from one that a kill cut short. Imports no torch."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from labkit import files
from labkit.errors import UserError

SEAL = "labkit.json"  # written last, once every rank has finished its part
FORMAT_VERSION = 1
_LAYOUTS = {"single": "ddp", "hsdp": "fsdp2"}  # strategies whose checkpoints are alike


def _by_step(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name[11:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[11:]))


def whole(folder: Path) -> list[Path]:
    """Oldest first. `folder` is a run, or one checkpoint."""
    return [path for path in [folder, *_by_step(folder)] if (path / SEAL).is_file()]


def seal(checkpoint: Path, identity: dict[str, Any], keep: int | None) -> None:
    files.write_whole(checkpoint / SEAL, json.dumps({"format_version": FORMAT_VERSION, **identity}, indent=1))
    for old in whole(checkpoint.parent)[: -keep if keep else 0]:
        (old / SEAL).unlink()
        shutil.rmtree(old)


def set_aside_unsealed(folder: Path) -> None:
    """The resumed run will want their names."""
    for path in _by_step(folder):
        if not (path / SEAL).is_file():
            path.rename(files.free_name(path.with_name(f"unfinished-{path.name}")))


def require_same_run(checkpoint: Path, identity: dict[str, Any]) -> None:
    try:
        saved = dict(json.loads((checkpoint / SEAL).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{checkpoint / SEAL} is damaged: resume from an earlier checkpoint.") from None
    if saved.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer labkit: upgrade to resume it.")
    for name, now in identity.items():
        then = saved.get(name, now)
        if name == "world_size" and not identity["strategy"].startswith("zero"):
            continue  # only DeepSpeed's files are tied to the number of ranks
        if (_LAYOUTS.get(then, then) if name == "strategy" else then) != (
            _LAYOUTS.get(now, now) if name == "strategy" else now
        ):
            raise UserError(f"{checkpoint} was saved with {name} {then}, and this run has {now}: resume with the same.")


def layout(folder: Path) -> dict[str, int]:
    """Each file's size."""
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}
