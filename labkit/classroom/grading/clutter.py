"""What students hand in by accident. It is set aside in bulk, so that it costs nobody else anything."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", "site-packages", "node_modules"}
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")  # a folder with one of these is an environment, whatever its name


def is_clutter(name: str) -> bool:
    """Whether an editor, an operating system or an installer has left this file or folder."""
    return name.startswith(".") or name in _NAMES


def environments(paths: Sequence[PurePosixPath]) -> set[tuple[str, ...]]:
    """The folders that are Python environments. One that has a notebook at its top is also somebody's work."""
    found = set()
    for path in paths:
        found |= {path.parts[:depth] for depth, name in enumerate(path.parts) if depth and name in ENVIRONMENT_MARKS}
    return found - {path.parent.parts for path in paths if path.suffix.lower() == ".ipynb"}


def root_of(path: PurePosixPath, in_environments: Collection[tuple[str, ...]]) -> PurePosixPath | None:
    """The outermost piece of clutter that this path is in, or is."""
    for depth, name in enumerate(path.parts, 1):
        if is_clutter(name) or path.parts[:depth] in in_environments:
            return PurePosixPath(*path.parts[:depth])
    return None
