"""The `records/` of a grading folder: its settings, each notebook's result, and a copy of each notebook."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from labkit import files, formats, labs, machine
from labkit.classroom import handing_out
from labkit.errors import UserError

_LIBRARIES = ("labkit", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "torchao", "numpy", "ipython")
_OPTIONAL = ("bitsandbytes", "deepspeed")


@functools.cache
def fingerprint(lab: str | None) -> str:
    """Return a hash of everything that this lab's grades depend on. With None, it covers every lab."""
    paths = list(handing_out.package_files().values())  # A check may use any part of labkit.
    paths += labs.common_check_files()
    for each in labs.everything().values():
        if lab in (None, each.number):
            paths += [each.notebook, *each.check_files()]
    libraries = [machine.versions(_LIBRARIES + _OPTIONAL), [machine.is_installed(name) for name in _OPTIONAL]]
    digest = hashlib.sha256(repr(libraries).encode())
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other graders out of the folder. The system frees the lock when this process ends, even if it is killed."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, not a folder.")
    (out / "records").mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / "records" / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another grader is working in {out}: wait until it has finished.") from None
    with lock:
        yield


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads(files.read_text(path, 50_000_000)))
        settings["format_version"] = int(settings["format_version"])
        settings["seed"] = int(settings["seed"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged: delete it, and pass the earlier --seed.") from None
    if settings["format_version"] > formats.GRADING_RECORD:
        raise UserError(f"{path.parents[1]} was graded by a newer labkit: upgrade to go on with it.")
    return settings


class Records:
    def __init__(self, out: Path, seed: int | None) -> None:
        """Without a seed, use the one that this folder was graded with, or draw a new one."""
        self.folder = out / "records"
        self.settings: dict[str, Any] = {"format_version": formats.GRADING_RECORD, "seed": secrets.randbits(32)}
        if (self.folder / "settings.json").exists():
            self.settings = read_settings(self.folder / "settings.json")
        self.remember(seed=self.seed if seed is None else seed)

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    def remember(self, **settings: Any) -> None:
        self.settings |= settings
        files.write_atomic(self.folder / "settings.json", json.dumps(self.settings))

    def key(self, sha256: str, *settings: object) -> str:
        """Return the name of the record for this file, graded with this seed and these settings."""
        return hashlib.sha256(repr((sha256, self.seed, *settings)).encode(errors="replace")).hexdigest()[:32]

    def load(self, key: str) -> dict[str, Any] | None:
        """Return the record, even if it is out of date. Return None if it is missing or damaged."""
        with contextlib.suppress(OSError, ValueError):
            record = json.loads((self.folder / f"{key}.json").read_bytes())
            if isinstance(record, dict) and "status" in record:
                return record
        return None

    def save(self, key: str, record: dict[str, Any], notebook: str | None) -> None:
        stamp = {"format_version": formats.GRADING_RECORD, "fingerprint": fingerprint(record.get("lab"))}
        files.write_atomic(self.folder / f"{key}.json", json.dumps({**stamp, **record, "notebook": notebook}))

    def copy_path(self, sha256: str) -> Path:
        return self.folder / "notebooks" / f"{sha256}.ipynb"

    def keep_copy(self, sha256: str, notebook: Any) -> None:
        """Keep the notebook for a later regrade, without its pictures, on which no grade depends."""
        if self.copy_path(sha256).exists():
            return
        cells = [{key: value for key, value in cell.items() if key != "attachments"} for cell in notebook.cells]
        files.write_atomic(self.copy_path(sha256), json.dumps(notebook | {"cells": cells}))


def is_current(record: dict[str, Any]) -> bool:
    """Return whether the record was made with today's checks and libraries."""
    return record.get("fingerprint") == fingerprint(record.get("lab"))
