"""The `records/` of a grading folder: its settings, the result for each notebook, and a copy to grade again."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import labkit
from labkit import editions, files, formats, labs, machine
from labkit.classroom import reading
from labkit.errors import UserError

_LIBRARIES = ("labkit", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "torchao", "numpy", "ipython")
_OPTIONAL = ("bitsandbytes", "deepspeed")


@functools.cache
def fingerprint(lab: str | None) -> str:
    """Changes when anything changes that could change this lab's grades: a check may use any part of labkit."""
    package = Path(labkit.__file__).parent
    paths = {*package.rglob("*.py"), *package.rglob("*.json")}
    paths |= {path for edition in editions.ALL for path in editions.notebooks(edition).values()}
    paths |= set(labs.common_check_files())
    for each in labs.everything().values():
        paths -= set(each.check_files())
        if lab in (None, each.number):
            paths |= set(each.check_files())
    libraries = [machine.versions(_LIBRARIES + _OPTIONAL), [machine.is_installed(name) for name in _OPTIONAL]]
    digest = hashlib.sha256(repr(libraries).encode())
    for path in sorted(paths):
        number = path.name.removeprefix("lab")[:2]  # of lab02.py, or of 02_data_parallel.ipynb
        belongs_to_another_lab = lab is not None and number.isdigit() and number != lab
        if not belongs_to_another_lab:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system frees the lock when its holder ends, however that happens."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, not a folder.")
    (out / "records").mkdir(parents=True, exist_ok=True)
    with (out / "records" / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another grader is working in {out}: wait until it has finished.") from None
        yield


class Records:
    def __init__(self, out: Path, seed: int | None) -> None:
        """Without a seed, takes the one that this folder was graded with, or draws a new one."""
        self.folder = out / "records"
        self.settings: dict[str, Any] = {"format_version": formats.GRADING_RECORD, "seed": secrets.randbits(32)}
        path = self.folder / "settings.json"
        if path.exists():
            try:
                self.settings = dict(json.loads(files.read_text(path, 50_000_000)))
                version = int(self.settings["format_version"])
                self.settings["seed"] = int(self.settings["seed"])
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{path} is damaged: delete it, and pass the earlier --seed.") from None
            if version > formats.GRADING_RECORD:
                raise UserError(f"{out} was graded by a newer labkit: upgrade to go on with it.")
        self.remember(seed=self.seed if seed is None else seed)

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    def remember(self, **settings: Any) -> None:
        self.settings |= settings
        files.write_atomic(self.folder / "settings.json", json.dumps(self.settings))

    def key(self, sha256: str, *settings: object) -> str:
        return hashlib.sha256(repr((sha256, self.seed, *settings)).encode(errors="replace")).hexdigest()[:32]

    def load(self, key: str) -> dict[str, Any] | None:
        """However old it is."""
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

    def keep_copy(self, sha256: str, data: bytes) -> None:
        """Without its outputs and drawings, on which no grade depends."""
        if self.copy_path(sha256).exists():
            return
        with contextlib.suppress(UserError):  # it is no notebook
            notebook = reading.parse(data, "it")
            for cell in notebook.cells:
                cell.pop("attachments", None)
            files.write_atomic(self.copy_path(sha256), json.dumps(notebook))


def is_current(record: dict[str, Any]) -> bool:
    return record.get("fingerprint") == fingerprint(record.get("lab"))
