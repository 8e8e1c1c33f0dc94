"""Write files that users go on to edit: replace our own earlier copy, and never an edited one."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from labkit import files

RECEIPTS = ".labkit-written.json"


def hand_out(folder: Path, contents: dict[str, str]) -> dict[str, str]:
    """For each name: `written`, `unchanged`, `updated`, or `kept` where the user has changed it."""
    try:
        receipts = dict(json.loads((folder / RECEIPTS).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        receipts = {}  # without receipts, every file that differs counts as edited
    outcome = {}
    for name, text in contents.items():
        path, digest = folder / name, hashlib.sha256(text.encode()).hexdigest()
        found = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        if found == digest:
            outcome[name] = "unchanged"
        elif not path.exists() or (found is not None and found == receipts.get(name)):
            outcome[name] = "updated" if found else "written"
            files.write_whole(path, text)
        else:
            outcome[name] = "kept"
            continue
        receipts[name] = digest
    files.write_whole(folder / RECEIPTS, json.dumps({"format_version": 1, "sha256": receipts}, indent=1))
    return outcome
