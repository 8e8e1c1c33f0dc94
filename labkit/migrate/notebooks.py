"""Give an old notebook the stamp that today's notebooks carry, so that it can be updated and graded.

Format 1, which labkit 0.1.0 and 0.2.0 wrote, had no hashes of the given cells. given_cells.json has them for each
notebook of those two releases. Later releases need no entry there, because their notebooks carry their own.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from labkit import formats, labs
from labkit.classroom import edition, reading

_ENOUGH = 6  # cells that must match. A few cells, such as the one that sets TIER, are the same in every lab


def upgrade(notebook: Any) -> Any:
    """Return the notebook with a stamp of today's format. One that is not recognised as a lab is returned as it is.

    Some editors drop a notebook's metadata, so the lab and the release are recognised from the cells.
    """
    if edition.given(notebook):
        return notebook
    hashes = {edition.digest(cell.source) for cell in notebook.cells}

    def matches(stamp: dict[str, Any]) -> int:
        return len(hashes.intersection(stamp["given"].values()))

    best = max(_known_stamps(), key=matches)
    if matches(best) < _ENOUGH:
        return notebook
    # A cell's id is the hash of the text that it was given with. This finds the text of a lab that an instructor edited.
    unchanged = [cell for cell in notebook.cells if cell.id == hashlib.sha256(cell.source.encode()).hexdigest()[:8]]
    given = best["given"] | {cell.id: edition.digest(cell.source) for cell in unchanged}

    upgraded = copy.copy(notebook)
    stamp = {"format_version": formats.NOTEBOOK, "lab": best["lab"], "edition": best["edition"], "given": given}
    upgraded["metadata"] = notebook.metadata | {"labkit": stamp}
    return upgraded


@functools.cache
def _known_stamps() -> list[dict[str, Any]]:
    """Return the stamp of each notebook that has been handed out, newest first."""
    todays = [edition.stamp_of(reading.read(lab.notebook)) for lab in labs.everything().values()]
    return todays + json.loads(Path(__file__).with_name("given_cells.json").read_bytes())
