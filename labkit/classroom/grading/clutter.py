"""Recognise the files that students hand in by accident, so that the grader can skip them without reading them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", "site-packages", "node_modules"}
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")  # a folder with one of these is an environment, whatever its name


def is_clutter(name: str) -> bool:
    """Return whether an editor, an operating system or an installer has left this file or folder."""
    return name.startswith(".") or name in _NAMES


def environments(paths: Sequence[PurePosixPath]) -> set[tuple[str, ...]]:
    """Return the folders that are Python environments. A folder with a notebook directly in it is not one."""
    found = set()
    for path in paths:
        for depth, name in enumerate(path.parts):
            if depth and name in ENVIRONMENT_MARKS:
                found.add(path.parts[:depth])
    return found - {path.parent.parts for path in paths if path.suffix.lower() == ".ipynb"}


def root_of(path: PurePosixPath, in_environments: Collection[tuple[str, ...]]) -> PurePosixPath | None:
    """Return the outermost part of this path that is clutter, or None if no part is."""
    for depth, name in enumerate(path.parts, 1):
        if is_clutter(name) or path.parts[:depth] in in_environments:
            return PurePosixPath(*path.parts[:depth])
    return None
