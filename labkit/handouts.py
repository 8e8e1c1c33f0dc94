"""Write files that users go on to edit: replace our own earlier copy, and never an edited one."""

from __future__ import annotations

import hashlib
import itertools
import json
from pathlib import Path

from labkit import files
from labkit.errors import UserError

RECEIPTS = ".labkit-written.json"


def _receipts(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / RECEIPTS).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # without receipts, every file that differs counts as edited


def is_ours(path: Path) -> bool:
    """Whether writing here would lose nothing: there is no file, or it is still as we wrote it."""
    if not path.exists():
        return True
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == _receipts(path.parent).get(path.name)


def hand_out(folder: Path, contents: dict[str, str]) -> dict[str, str]:
    """For each name: `written`, `unchanged`, `updated`, or `kept` where the user has changed it."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder.")
    receipts, outcome = _receipts(folder), {}
    for name, text in contents.items():
        path, data = folder / name, text.encode(errors="replace")
        if path.is_file() and path.read_bytes() == data:
            outcome[name] = "unchanged"
        elif is_ours(path):
            outcome[name] = "updated" if path.exists() else "written"
            files.write_whole(path, data)
        else:
            outcome[name] = "kept"
            continue
        receipts[name] = hashlib.sha256(data).hexdigest()
    files.write_whole(folder / RECEIPTS, json.dumps({"format_version": 1, "sha256": receipts}, indent=1))
    return outcome


def replace(path: Path, text: str) -> Path | None:
    """Write a file that must be current. If the user has edited the old one, returns where that now is."""
    aside = None
    if not is_ours(path) and not (path.is_file() and path.read_bytes() == text.encode(errors="replace")):
        names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in itertools.count(1))
        aside = path.rename(next(name for name in names if not name.exists()))
    hand_out(path.parent, {path.name: text})
    return aside
