"""What a batch has found so far, kept on disk so that it can resume."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

import labkit
from labkit import editions, files, formats, machine
from labkit.errors import UserError


@functools.cache
def fingerprint(lab: str | None) -> str:
    """Changes when anything changes that could change this lab's grades."""
    package = Path(labkit.__file__).parent
    parts = [*package.glob("grading/*.py"), *package.glob("checks/*.py")]
    parts += [path for edition in editions.ALL for path in editions.notebooks(edition).values()]
    digest = hashlib.sha256(repr([machine.is_installed(name) for name in ("bitsandbytes", "deepspeed")]).encode())
    for path in sorted(parts):
        number = path.name.removeprefix("lab")[:2]  # of lab02.py, or of 02_data_parallel.ipynb
        belongs_to_another_lab = lab is not None and number.isdigit() and number != lab
        if not belongs_to_another_lab:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Records:
    def __init__(self, out: Path, seed: int | None) -> None:
        """Without a seed, takes the one that this folder was graded with, or draws a new one."""
        self.folder = out / "records"
        settings = self.folder / "settings.json"
        if settings.exists():
            try:
                stored = json.loads(files.read_text(settings, 10_000))
                version = int(stored["format_version"])
                if seed is None:
                    seed = int(stored["seed"])
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{settings} is damaged: delete it, and pass the earlier --seed.") from None
            if version > formats.GRADING_RECORD:
                raise UserError(f"{out} was graded by a newer labkit: upgrade to go on with it.")
        self.seed = secrets.randbits(32) if seed is None else seed
        files.write_atomic(settings, json.dumps({"format_version": formats.GRADING_RECORD, "seed": self.seed}))

    def key(self, data: bytes, *settings: object) -> str:
        digest = hashlib.sha256(data)
        digest.update(repr((self.seed, *settings)).encode(errors="replace"))
        return digest.hexdigest()[:32]

    def load(self, key: str) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads((self.folder / f"{key}.json").read_bytes())
            if record["fingerprint"] == fingerprint(record.get("lab")):
                return record
        return None

    def save(self, key: str, record: dict[str, Any], notebook: str | None) -> None:
        stamp = {"format_version": formats.GRADING_RECORD, "fingerprint": fingerprint(record.get("lab"))}
        files.write_atomic(self.folder / f"{key}.json", json.dumps({**stamp, **record, "notebook": notebook}))
