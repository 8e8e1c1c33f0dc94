"""The `records/` of a grading folder: each notebook's result, and a copy of each notebook, roster and sheet.

These files are named after their content, and are never changed. Only those that the term refers to count.
"""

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
from labkit.classroom import edition, handing_out
from labkit.errors import UserError

SETTINGS = "settings.json"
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
            if each.source.exists():  # Follow-through credit uses its answers.
                paths.append(each.source)
    libraries = [machine.versions(_LIBRARIES + _OPTIONAL), [machine.is_installed(name) for name in _OPTIONAL]]
    digest = hashlib.sha256(repr(libraries).encode())
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def key(sha256: str, *settings: object) -> str:
    """Return the name of the record for this file, graded with these settings and with today's checks."""
    return hashlib.sha256(repr((sha256, fingerprint(None), *settings)).encode(errors="replace")).hexdigest()[:32]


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
        raise UserError(f"{path} is damaged: restore it.") from None
    if settings["format_version"] > formats.GRADING_RECORD:
        raise UserError(f"{path.parents[1]} was graded by a newer labkit: upgrade to go on with it.")
    return settings


class Records:
    def __init__(self, out: Path) -> None:
        self.folder = out / "records"
        # The seed is drawn before anything is graded, so that a first run that is killed can go on with the same one.
        self.settings: dict[str, Any] = {"format_version": formats.GRADING_RECORD, "seed": secrets.randbits(32)}
        if (self.folder / SETTINGS).exists():
            self.settings = read_settings(self.folder / SETTINGS)

    @contextlib.contextmanager
    def grading(self, source: Path | None) -> Iterator[list[str]]:
        """Note that this download is being graded. Yield the other downloads whose grading was stopped."""
        before = self.settings.get("unfinished", [])
        ours = [str(source.resolve())] if source else []
        others = [path for path in before if path not in ours and Path(path).exists()]
        self._note_unfinished(others + ours)
        try:
            yield others
        except UserError:
            self._note_unfinished(before)
            raise
        self._note_unfinished(others)

    def _note_unfinished(self, downloads: list[str]) -> None:
        self.settings["unfinished"] = downloads
        files.write_atomic(self.folder / SETTINGS, json.dumps(self.settings))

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
        """Keep the notebook for a later regrade. The lab's own drawings are left out, because they are large."""
        if self.copy_path(sha256).exists():
            return
        given = set(edition.given(notebook).values())
        cells = [dict(cell) for cell in notebook.cells]
        for cell in cells:
            if edition.digest(cell["source"]) in given:
                cell.pop("attachments", None)
        files.write_atomic(self.copy_path(sha256), json.dumps(notebook | {"cells": cells}))

    def keep_table(self, path: Path) -> str:
        """Keep a copy of a roster or a sheet, and return its name inside this folder."""
        data = path.read_bytes()
        name = f"tables/{hashlib.sha256(data).hexdigest()[:16]}.csv"
        files.write_atomic(self.folder / name, data)
        return name


def is_current(record: dict[str, Any]) -> bool:
    """Return whether the record was made with today's checks and libraries."""
    return record.get("fingerprint") == fingerprint(record.get("lab"))
