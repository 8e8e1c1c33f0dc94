"""Open a grading folder of labkit 0.2.0 or earlier, which did not record the encodings of its tables."""

from __future__ import annotations

import codecs
from pathlib import Path

from labkit import files
from labkit.classroom.grading import adjustments
from labkit.classroom.grading.records import Records

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def encoding_of(path: Path) -> str:
    """The encoding in which those releases read this table. Its grades were computed from that reading."""
    data = path.read_bytes() if path.is_file() else b""
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    for encoding in [*marked[:1], "utf-8", "cp1252"]:
        try:
            data.decode(encoding)
        except UnicodeError:
            continue
        return encoding
    return "latin-1"  # which has a character for every byte


def upgrade(out: Path, kept: Records) -> None:
    """Record the encodings of the folder's copies, and rewrite the adjustments as UTF-8 beside the original."""
    if "roster_encoding" in kept.settings:
        return
    path = out / adjustments.NAME
    if (encoding := encoding_of(path)) != "utf-8":
        original = path.read_bytes()
        files.write_atomic(files.free_name(path.with_stem("adjustments.original")), original)
        files.write_atomic(path, original.decode(encoding).removeprefix("\ufeff").encode("utf-8-sig"))
    kept.remember(
        roster_encoding=encoding_of(kept.folder / "roster.csv"),
        sheet_encoding=encoding_of(kept.folder / "sheet.csv"),
    )
