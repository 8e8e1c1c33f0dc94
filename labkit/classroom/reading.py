"""Read a notebook, even after an editor, a mail program or a merge has damaged it."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat

from labkit import files, formats
from labkit.checks import scaffolds
from labkit.errors import UserError

LIMIT = 200_000_000  # bytes
CHECK = scaffolds.CHECK
WRITTEN = "YOUR ANSWER HERE"  # stands in the place of a model answer, as it does in nbgrader
KERNEL = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}
# A function that brings a notebook of any earlier format to today's. The command line supplies it.
Upgrade = Callable[[Any], Any]


def read(path: Path, *, whole: bool = False) -> Any:
    files.require(path, LIMIT)
    return parse(path.read_bytes(), str(path), whole=whole)


def parse(data: bytes, name: str, *, whole: bool = False) -> Any:
    """Return a valid notebook whose cells have distinct ids.

    With `whole`, it keeps its outputs and all its metadata. Otherwise it has only the metadata that labkit reads.
    """
    raw = _load_json(data, name)
    if not isinstance(raw, dict) or not isinstance(raw.get("cells"), list):
        raise UserError(f"{name} is not a notebook of nbformat 4: it has no list of cells.")
    saved_metadata = _dict(raw.get("metadata"))
    stamp = _dict(saved_metadata.get("labkit"))
    if isinstance(stamp.get("format_version"), int) and stamp["format_version"] > formats.NOTEBOOK:
        raise UserError(f"{name} comes from a newer labkit: upgrade to read it.")
    metadata: dict[str, Any] = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    if whole:
        metadata |= saved_metadata
    metadata["labkit"] = stamp

    cells = {}
    for saved in raw["cells"]:
        if isinstance(saved, dict):
            cell = _clean_cell(saved)
            if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", str(saved.get("id") or "")) and str(saved["id"]) not in cells:
                cell.id = str(saved["id"])
            cells[cell.id] = _with_saved_details(cell, saved) if whole else cell
    return _notebook(list(cells.values()), metadata)


def _notebook(cells: list[Any], metadata: dict[str, Any]) -> Any:
    return nbformat.from_dict({"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells})


def _load_json(data: bytes, name: str) -> Any:
    if data.startswith(b"%PDF"):
        raise UserError(f"{name} is a PDF, not a notebook: save it as .ipynb.")
    text = files.decode(data, name).strip()
    if not text:
        raise UserError(f"{name} is empty.")
    if text.startswith("<"):
        raise UserError(f"{name} is an HTML page, not a notebook: save it as .ipynb.")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if not text.startswith("{"):
            raise UserError(f"{name} is not a notebook: it does not hold JSON.") from None
        if re.search(r"^<{7} ", text, re.M):
            raise UserError(f"{name} holds the markers of an unfinished git merge.") from None
        line = getattr(error, "lineno", 1)
        raise UserError(f"{name} is truncated or damaged: its JSON breaks off at line {line}.") from None


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _clean_cell(saved: dict[str, Any]) -> Any:
    """Return a cell with a fresh id, and with the saved cell's text, pictures and labels."""
    source = saved.get("source") or ""
    source = "".join(map(str, source)) if isinstance(source, list) else str(source)
    source = re.sub(r"\r\n?", "\n", source).encode(errors="replace").decode()
    cell_type = saved["cell_type"] if saved.get("cell_type") in ("code", "markdown") else "raw"
    # nbformat's `new_code_cell` validates each cell on its own, which would take 0.1 s for a notebook.
    cell = nbformat.from_dict({"id": uuid.uuid4().hex, "cell_type": cell_type, "metadata": {}, "source": source})
    if cell_type == "code":
        cell.update(execution_count=None, outputs=[])

    metadata = _dict(saved.get("metadata"))
    if isinstance(metadata.get("tags"), list):
        cell.metadata.tags = list(dict.fromkeys(map(str, metadata["tags"])))
    if nbgrader := _dict(metadata.get("nbgrader")):
        cell.metadata.nbgrader = nbgrader
    if cell.cell_type != "code" and _dict(saved.get("attachments")):
        cell.attachments = saved["attachments"]
    return cell


def _with_saved_details(cell: Any, saved: dict[str, Any]) -> Any:
    """Return the cell with its saved outputs and metadata, unless nbformat finds them invalid."""
    metadata = {key: value for key, value in _dict(saved.get("metadata")).items() if key not in ("tags", "nbgrader")}
    detailed = cell | {"metadata": metadata | cell.metadata}
    if cell.cell_type == "code":
        detailed.update(outputs=saved.get("outputs", []), execution_count=saved.get("execution_count"))
    return detailed if nbformat.validator.isvalid(_notebook([detailed], {})) else cell


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def assigned(cell: Any) -> list[str]:
    """Return the names that a cell of parameters sets."""
    return re.findall(r"^(\w+) *(?::.*)?=", cell.source, re.M)


def defines(code: str, name: str) -> bool:
    """Return whether the code defines a function or a class of this name, or writes a script of this name."""
    return re.search(rf"(def|class|%%writefile) {re.escape(name)}\b", code) is not None


def answer_id(cell: Any) -> str | None:
    """Return the name of the exercise that this code cell answers, if it answers one."""
    return _solution_id(cell) if cell.cell_type == "code" else None


def written_id(cell: Any) -> str | None:
    """Return the name of the review question that this text cell answers, if it answers one."""
    return _solution_id(cell) if cell.cell_type == "markdown" else None


def _solution_id(cell: Any) -> str | None:
    nbgrader = cell.metadata.get("nbgrader", {})
    return str(nbgrader["grade_id"]) if nbgrader.get("solution") and "grade_id" in nbgrader else None


def points(cell: Any) -> float | None:
    """Return the points that the cell's nbgrader metadata gives it, if there are any."""
    return cell.metadata.get("nbgrader", {}).get("points")
