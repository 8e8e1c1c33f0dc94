"""Read text strictly, and write files without losing any."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, TextIO

from labkit import formats
from labkit.errors import UserError

RECEIPTS = ".labkit-written.json"  # the hash of each file in a folder, as we wrote it
SAVE_AS_UTF8 = "Save the file as UTF-8."
NAME_THE_ENCODING = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252, gbk, shift_jis or utf-16."
_BOM = "\ufeff"  # the byte-order mark, with which some programs start a file


def decode(data: bytes, name: str | Path, encoding: str = "utf-8-sig", advice: str = SAVE_AS_UTF8) -> str:
    """Return the text of the file `name`. A byte that is not valid in the encoding is refused, and never guessed at."""
    try:
        return data.decode(encoding)
    except UnicodeError:
        raise _wrong_encoding(name, io.BytesIO(data), encoding, advice) from None


def _wrong_encoding(name: str | Path, file: BinaryIO, encoding: str, advice: str) -> UserError:
    """Return an error that names the bad line. Python's own error only counts bytes, so the file is read again."""
    line = 1
    # This handler turns each bad byte into a lone surrogate, which is a character that no valid text holds.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text, contextlib.suppress(UnicodeError):
        while (piece := text.readline(2**20)) and not re.search("[\udc80-\udcff]", piece):
            line += piece.count("\n")
    return UserError(f"{name}, line {line}: this is not {encoding.upper().removesuffix('-SIG')} text. {advice}")


def require(path: Path, limit: int) -> None:
    """Refuse a path that is not a file, or a file of more than `limit` bytes."""
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} holds {size / 1e6:,.0f} MB, and the limit is {limit / 1e6:,.0f} MB.")


def read_text(path: Path, limit: int) -> str:
    require(path, limit)
    return decode(path.read_bytes(), path)


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a file that is too large to read whole, as strictly as `decode`. Every line ends in \\n."""
    try:
        with path.open(encoding=encoding) as file:
            if file.read(1) != _BOM:
                file.seek(0)
            yield file
    except UnicodeError:
        raise _wrong_encoding(path, path.open("rb"), encoding, NAME_THE_ENCODING) from None


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. It is renamed to `path` only when the block ends without an error."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists already, and is never overwritten: choose another name.")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def write_atomic(path: Path, content: str | bytes) -> None:
    """Write a temporary file and then rename it, so that an interruption leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(_encoded(content))
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def free_name(path: Path, taken: Callable[[Path], bool] = Path.exists) -> Path:
    """Return the path, or else the first of `name-2`, `name-3` and so on that is not taken."""
    candidate = path
    number = 1
    while taken(candidate):
        number += 1
        candidate = path.with_name(f"{path.stem}-{number}{path.suffix}")
    return candidate


def _read_receipts(folder: Path) -> dict[str, str]:
    """Return the hash of each file that labkit has written in this folder, by its name."""
    try:
        stored = json.loads((folder / RECEIPTS).read_bytes())
        receipts = dict(stored["sha256"])
        for name, sha256 in stored.get("pending", {}).items():  # labkit was stopped before or after it wrote this file.
            if _hash_of(folder / name) == sha256:
                receipts[name] = sha256
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # Without receipts, every file that differs counts as edited.
    return receipts


def _write_receipts(folder: Path, receipts: dict[str, str], **more: dict[str, str]) -> None:
    stored = {"format_version": formats.RECEIPTS, "sha256": receipts, **more}
    write_atomic(folder / RECEIPTS, json.dumps(stored, indent=1))


def _hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def written_in(folder: Path) -> list[str]:
    """Return the names of the files that labkit has written in this folder."""
    return [name for name in _read_receipts(folder) if name == Path(name).name]


def is_unedited(path: Path) -> bool:
    """Return whether the path can be written without loss: there is no file, or it is still as labkit wrote it."""
    if not path.exists():
        return True
    return path.is_file() and _hash_of(path) == _read_receipts(path.parent).get(path.name)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def write_unless_edited(folder: Path, contents: Mapping[str, str | bytes]) -> dict[str, str]:
    """Write files that users may edit. Return what became of each: written, unchanged, updated or kept."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder.")
    receipts = _read_receipts(folder)
    before = dict(receipts)
    outcomes = {}
    for name, text in contents.items():
        path = folder / name
        data = _encoded(text)
        sha256 = hashlib.sha256(data).hexdigest()
        if _holds(path, data):
            outcomes[name] = "unchanged"
        elif is_unedited(path):
            outcomes[name] = "updated" if path.exists() else "written"
            _write_receipts(folder, receipts, pending={name: sha256})  # so that a kill does not look like an edit
            write_atomic(path, data)
        else:
            outcomes[name] = "kept"
            continue
        receipts[name] = sha256
    if receipts != before:
        _write_receipts(folder, receipts)
    return outcomes


def write_keeping_edits(path: Path, text: str | bytes) -> Path | None:
    """Write a file that must be up to date. If the user has edited the old file, rename it and return its path."""
    moved_to = None
    if not is_unedited(path) and not _holds(path, _encoded(text)):
        names = (path.with_name(f"{path.stem}.edited-{n}{path.suffix}") for n in itertools.count(1))
        moved_to = path.rename(next(name for name in names if not name.exists()))
    write_unless_edited(path.parent, {path.name: text})
    return moved_to


def folder_for_sockets(longest: int = 60) -> str:
    """Return a temporary folder with a short path, because a socket's path can have only about 100 bytes."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= longest else "/tmp"
