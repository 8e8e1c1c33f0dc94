"""Read a notebook as editors, mail programs and merges leave it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import nbformat

from labkit import files, formats
from labkit.checks import scaffolds
from labkit.errors import UserError

LIMIT = 200_000_000  # bytes
CHECK = scaffolds.CHECK
WRITTEN = "YOUR ANSWER HERE"  # in the place of a model answer, as nbgrader has it
KERNEL = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}


def read(path: Path) -> Any:
    files.require(path, LIMIT)
    return parse(path.read_bytes(), str(path))


def parse(data: bytes, name: str) -> Any:
    """A valid notebook without outputs, whose cells have distinct ids."""
    if data.startswith(b"%PDF"):
        raise UserError(f"{name} is a PDF, not a notebook: save it as .ipynb.")
    text = files.decode(data, name).strip()
    if not text:
        raise UserError(f"{name} is empty.")
    if text.startswith("<"):
        raise UserError(f"{name} is an HTML page, not a notebook: save it as .ipynb.")
    try:
        raw = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if not text.startswith("{"):
            raise UserError(f"{name} is not a notebook: it does not hold JSON.") from None
        if re.search(r"^<{7} ", text, re.M):
            raise UserError(f"{name} holds the markers of an unfinished git merge.") from None
        raise UserError(
            f"{name} is truncated or damaged: its JSON breaks off at line {getattr(error, 'lineno', 1)}."
        ) from None
    if not isinstance(raw, dict) or not isinstance(raw.get("cells"), list):
        raise UserError(f"{name} is not a notebook of nbformat 4: it has no list of cells.")
    ours = _dict(_dict(raw.get("metadata")).get("labkit"))
    if isinstance(ours.get("format_version"), int) and ours["format_version"] > formats.NOTEBOOK:
        raise UserError(f"{name} comes from a newer labkit: upgrade to read it.")
    metadata: dict[str, Any] = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    if ours:
        metadata["labkit"] = ours
    ids: set[str] = set()
    cells = [_cell(cell, number, ids) for number, cell in enumerate(raw["cells"]) if isinstance(cell, dict)]
    return nbformat.from_dict({"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells})


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _cell(raw: dict[str, Any], number: int, ids: set[str]) -> dict[str, Any]:
    source = raw.get("source") or ""
    source = "".join(map(str, source)) if isinstance(source, list) else str(source)
    given = str(raw.get("id"))
    tags = _dict(raw.get("metadata")).get("tags")
    metadata: dict[str, Any] = {"tags": list(dict.fromkeys(map(str, tags)))} if isinstance(tags, list) else {}
    if nbgrader := _dict(_dict(raw.get("metadata")).get("nbgrader")):
        metadata["nbgrader"] = nbgrader
    keeps_its_id = "id" in raw and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", given) and given not in ids
    cell: dict[str, Any] = {
        "id": given if keeps_its_id else f"renumbered-{number}",
        "cell_type": raw.get("cell_type") if raw.get("cell_type") in ("code", "markdown") else "raw",
        "metadata": metadata,
        "source": re.sub(r"\r\n?", "\n", source).encode(errors="replace").decode(),
    }
    ids.add(cell["id"])
    if cell["cell_type"] == "code":
        cell.update(execution_count=None, outputs=[])
    elif _dict(raw.get("attachments")):
        cell["attachments"] = raw["attachments"]
    return cell


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def answer_id(cell: Any) -> str | None:
    """The exercise that this code cell answers."""
    return _solution_id(cell) if cell.cell_type == "code" else None


def written_id(cell: Any) -> str | None:
    """The review question that this cell answers, in words."""
    return _solution_id(cell) if cell.cell_type == "markdown" else None


def _solution_id(cell: Any) -> str | None:
    nbgrader = cell.metadata.get("nbgrader", {})
    return str(nbgrader["grade_id"]) if nbgrader.get("solution") and "grade_id" in nbgrader else None


def points(cell: Any) -> float | None:
    """What nbgrader's metadata says that the cell is worth."""
    return cell.metadata.get("nbgrader", {}).get("points")
