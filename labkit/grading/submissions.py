"""List what was handed in: a notebook, a folder, or a zip. Nothing is unpacked to disk, and nothing is changed."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from labkit import files
from labkit.course import reading
from labkit.errors import UserError
from labkit.grading import names

ARCHIVE_LIMIT = 4_000_000_000  # bytes, packed or unpacked
FILE_COUNT_LIMIT = 20_000
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError, OSError, ValueError)


@dataclass
class Submission:
    path: PurePosixPath  # within what was handed in
    size: int
    modified: float
    opener: Callable[[], bytes]
    problem: str = ""  # why it cannot be read
    owner: names.Owner = field(default_factory=lambda: names.Owner(""))
    student: str = ""

    @property
    def clutter(self) -> bool:
        """Left by an editor or an operating system."""
        return any(part.startswith(".") or part in _CLUTTER for part in self.path.parts)

    @property
    def named_as_notebook(self) -> bool:
        return ".ipynb" in self.path.name.lower() or self.path.suffix.lower() == ".zip"

    def read(self) -> bytes:
        if self.problem:
            raise UserError(self.problem)
        if self.size > reading.LIMIT:
            raise UserError(f"It holds {self.size / 1e6:,.0f} MB, and the limit is {reading.LIMIT / 1e6:,.0f} MB.")
        try:
            return self.opener()
        except _DAMAGE as error:
            raise UserError(f"It could not be read ({getattr(error, 'strerror', None) or error}).") from None


@contextlib.contextmanager
def collect(source: Path, *, leave_out: Path | None = None) -> Iterator[list[Submission]]:
    """Every file, with its student. They can be read until the block ends."""
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            found = list(_folder(source, leave_out))
        elif source.suffix.lower() == ".zip" or (source.is_file() and zipfile.is_zipfile(source)):
            files.require(source, ARCHIVE_LIMIT)
            found = list(_archive(stack.enter_context(_open(source, str(source))), str(source)))
        else:
            files.require(source, ARCHIVE_LIMIT)
            found = [Submission(PurePosixPath(source.name), source.stat().st_size, 0, source.read_bytes)]
        found = [inner for outer in found for inner in _unwrap(outer)]
        # A folder may be any size, because nothing in it is unpacked.
        unpacked = sum(min(s.size, reading.LIMIT) for s in found) if source.is_file() else 0
        _within_limits(len(found), unpacked, str(source))
        real = [submission for submission in found if not submission.clutter]
        if not real:
            raise UserError(f"{source} holds no files to grade.")
        ids = defaultdict(set)
        for submission, owner in zip(real, names.owners([s.path for s in real], source.stem), strict=True):
            submission.owner = owner
            ids[owner.name].add(owner.lms_id)
        for submission in real:
            name, lms_id = submission.owner.name, submission.owner.lms_id
            submission.student = f"{name} ({lms_id})" if lms_id and len(ids[name]) > 1 else name
        yield sorted(found, key=lambda submission: submission.path)


def _folder(root: Path, leave_out: Path | None) -> Iterator[Submission]:
    count = 0
    skipped = leave_out.resolve() if leave_out else None
    for here, folders, found in os.walk(root):
        links = [name for name in folders if Path(here, name).is_symlink()]
        folders[:] = [
            name for name in folders if Path(here, name).resolve() != skipped and name not in (".git", ".venv")
        ]
        for path in (Path(here, name) for name in found + links):
            _within_limits(count := count + 1, 0, str(root))
            status = path.lstat()
            problem = ""
            if not stat.S_ISREG(status.st_mode):
                problem = "It is a link or a device, which the grader does not follow."
            name = os.fsencode(path.relative_to(root)).decode(errors="replace")
            yield Submission(PurePosixPath(name), status.st_size, status.st_mtime, path.read_bytes, problem)


def _open(file: Path | io.BytesIO, name: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except _DAMAGE:
        raise UserError(f"{name} is not a whole zip archive.") from None


def _within_limits(count: int, size: int, name: str) -> None:
    if count > FILE_COUNT_LIMIT:
        raise UserError(f"{name} holds more than the limit of {FILE_COUNT_LIMIT:,} files.")
    if size > ARCHIVE_LIMIT:
        raise UserError(f"{name} unpacks to {size / 1e9:.1f} GB, and the limit is {ARCHIVE_LIMIT / 1e9:g} GB.")


def _archive(archive: zipfile.ZipFile, name: str) -> Iterator[Submission]:
    _within_limits(len(archive.infolist()), sum(member.file_size for member in archive.infolist()), name)
    for member in archive.infolist():
        text = member.filename
        if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so
            with contextlib.suppress(UnicodeError):
                text = text.encode("cp437").decode()
        path = PurePosixPath(text.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or text[1:3] in (":/", ":\\"):
            raise UserError(f"{name} is refused: the path {text!r} leaves its folder.")
        if path.parts and not text.endswith(("/", "\\")):
            modified = time.mktime((*member.date_time, 0, 0, -1))
            yield Submission(path, member.file_size, modified, functools.partial(_member, archive, member))


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # bounded, in case the header understates the size


def _unwrap(outer: Submission) -> list[Submission]:
    """A student's own zip is opened, one level deep. If it is bad, only that student is affected."""
    if outer.path.suffix.lower() != ".zip" or outer.clutter:
        return [outer]

    def reopen(index: int) -> bytes:
        return list(_archive(_open(io.BytesIO(outer.read()), "It"), "It"))[index].opener()

    try:
        inner = list(_archive(_open(io.BytesIO(outer.read()), "It"), "It"))
    except UserError as error:
        outer.problem = str(error)
        inner = []
    if not inner:
        return [outer]
    return [
        Submission(outer.path / member.path, member.size, outer.modified, functools.partial(reopen, index))
        for index, member in enumerate(inner)
    ]
