"""The stamp in a notebook's metadata, which says what the lab held when the notebook was handed out.

The stamp has a hash of each given cell. That is enough to tell given text from a student's own, and to see that a
notebook is out of date, without a copy of any earlier notebook.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

import labkit
from labkit import formats
from labkit.labs import Lab


def digest(source: str) -> str:
    """Return a short hash of a cell's text. It ignores the spaces at line ends, which editors remove."""
    lines = [line.rstrip() for line in source.strip().splitlines()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]


def new_stamp(handed_out: Any, lab: Lab) -> dict[str, Any]:
    """Return the stamp for a lab's notebook as students get it."""
    everything = json.dumps(handed_out.cells, sort_keys=True)
    revision = hashlib.sha256(everything.encode()).hexdigest()[:16]  # It changes with any edit of the lab.
    return {
        "format_version": formats.NOTEBOOK,
        "lab": lab.number,
        "edition": labkit.__version__,
        "revision": revision,
        "given": {cell.id: digest(cell.source) for cell in handed_out.cells},
    }


def stamp_of(notebook: Any) -> dict[str, Any]:
    return notebook.metadata.get("labkit", {})


def given(notebook: Any) -> dict[str, str]:
    """Return the hash that each cell had when it was handed out, by the cell's id. Without a stamp, there are none."""
    hashes = stamp_of(notebook).get("given")
    if not isinstance(hashes, dict):
        return {}
    return {cell_id: str(value) for cell_id, value in hashes.items()}


def release_of(notebook: Any) -> str:
    """Return the version of labkit that built the notebook. If the stamp does not say, return today's."""
    stamped = re.match(r"\d{1,4}(\.\d{1,4}){1,3}\w{0,8}", str(stamp_of(notebook).get("edition")))
    return stamped[0] if stamped else labkit.__version__


def is_newer(notebook: Any) -> bool:
    """Return whether the notebook was built by a later labkit than this one."""
    return _numbers(release_of(notebook)) > _numbers(labkit.__version__)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def is_out_of_date(notebook: Any, today: Any) -> bool:
    """Return whether `today`, the notebook that students get now, has changed since `notebook` was handed out."""
    return stamp_of(notebook).get("revision") != stamp_of(today)["revision"] and not is_newer(notebook)
