"""Read files as people save them, and write files without losing any."""

from __future__ import annotations

import codecs
import itertools
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from labkit.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark, or else Windows-1252, which Excel writes."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def require(path: Path, limit: int) -> None:
    """Refuse a path that is no file, or one of more than `limit` bytes."""
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} holds {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB.")


def read_text(path: Path, limit: int) -> str:
    require(path, limit)
    return decode(path.read_bytes())


def write_whole(path: Path, content: str | bytes) -> None:
    """Write beside the file and rename, so that an interruption leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def free_name(path: Path, taken: Callable[[Path], bool] = Path.exists) -> Path:
    """The path, or the first of `name-2`, `name-3` and so on that does not exist."""
    names = (path.with_name(f"{path.stem}-{n}{path.suffix}") if n > 1 else path for n in itertools.count(1))
    return next(name for name in names if not taken(name))
