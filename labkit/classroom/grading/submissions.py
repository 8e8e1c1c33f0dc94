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
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from labkit import files
from labkit.classroom import reading
from labkit.classroom.grading import clutter, names
from labkit.errors import UserError

ARCHIVE_LIMIT = 4_000_000_000  # bytes, packed or unpacked
LISTING_LIMIT = 1_000_000  # files, clutter included
FILE_COUNT_LIMIT = 20_000  # of those that are looked at
FILES_OF_A_STUDENT = 100  # that are looked at, notebooks first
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
    ignored: str = ""  # why it is skipped. Such an entry may stand for a whole folder
    sha256: str = ""  # of the original file, if `opener` reads the grading folder's copy of it
    may_be_garbled: bool = False  # Its zip does not say how its name is encoded.

    @classmethod
    def absent(cls, path: PurePosixPath, **fields: Any) -> Submission:
        """Return an entry that has no content to read, such as the entry of a student who handed in nothing."""
        return cls(path, size=0, modified=0, opener=bytes, **fields)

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
    """Yield every file that was handed in, with its student. The files can be read until the block ends."""
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            found = list(_folder(source, leave_out))
        elif source.suffix.lower() == ".zip" or (source.is_file() and zipfile.is_zipfile(source)):
            files.require(source, ARCHIVE_LIMIT)
            found = list(_archive(stack.enter_context(_open(source, str(source))), str(source)))
        else:
            files.require(source, ARCHIVE_LIMIT)
            status = source.stat()
            found = [Submission(PurePosixPath(source.name), status.st_size, status.st_mtime, source.read_bytes)]
        found = [inner for outer in _fold_clutter(found) for inner in _unwrap(outer)]

        real = [submission for submission in found if not submission.ignored]
        if not real:
            raise UserError(f"{source} holds no files to grade.")
        by_owner = defaultdict(list)
        for submission, owner in zip(real, names.owners([s.path for s in real], source.stem), strict=True):
            submission.owner = replace(owner, may_be_garbled=submission.may_be_garbled and not owner.name.isascii())
            by_owner[owner.name, owner.lms_id].append(submission)
        real = [submission for own in by_owner.values() for submission in _first_few(own)]
        _require_within_limits(real, source)
        for submission, student in zip(real, names.labels([(s.owner, "") for s in real]), strict=True):
            submission.student = student
        yield sorted([*real, *(s for s in found if s.ignored)], key=lambda submission: submission.path)


def _require_within_limits(found: list[Submission], source: Path) -> None:
    if len(found) > FILE_COUNT_LIMIT:
        raise UserError(f"{source} holds more than the limit of {FILE_COUNT_LIMIT:,} files.")
    # Only notebooks within the size limit are ever unpacked. A folder may have any size, because it is not unpacked.
    unpacked = sum(s.size for s in found if s.size <= reading.LIMIT and s.named_as_notebook)
    if source.is_file() and unpacked > ARCHIVE_LIMIT:
        raise UserError(f"{source} unpacks to {unpacked / 1e9:.1f} GB, and the limit is {ARCHIVE_LIMIT / 1e9:g} GB.")


def _left_behind(path: PurePosixPath) -> Submission:
    return Submission.absent(path, ignored="An editor, an operating system or an installer left it.")


def _fold_clutter(found: list[Submission]) -> list[Submission]:
    """Replace the files in each folder of clutter by one entry. A single file keeps its own name."""
    environments = clutter.environments([submission.path for submission in found])
    kept = []
    inside = defaultdict(list)
    for submission in found:
        if root := clutter.root_of(submission.path, environments):
            inside[root].append(submission.path)
        else:
            kept.append(submission)
    return kept + [_left_behind(paths[0] if len(paths) == 1 else root) for root, paths in inside.items()]


def _first_few(own: list[Submission]) -> list[Submission]:
    """Return as many of one student's files as the limit allows, and one entry that reports the rest."""
    own = sorted(own, key=lambda file: (not file.named_as_notebook, len(file.path.parts), file.path))
    if rest := own[FILES_OF_A_STUDENT:]:
        first, *others = rest
        first.problem = f"It and {len(others):,} more are past the limit of {FILES_OF_A_STUDENT} files for a student."
    return own[: FILES_OF_A_STUDENT + 1]


def _folder(root: Path, leave_out: Path | None) -> Iterator[Submission]:
    count = 0
    skipped = leave_out.resolve() if leave_out else None

    def name_of(path: Path) -> PurePosixPath:
        return PurePosixPath(os.fsencode(path.relative_to(root)).decode(errors="replace"))

    for here, folders, found in os.walk(root):
        links = [name for name in folders if Path(here, name).is_symlink()]
        not_entered = [name for name in folders if clutter.is_clutter(name) and name != ".ipynb_checkpoints"]
        yield from (_left_behind(name_of(Path(here, name))) for name in not_entered if name not in links)
        folders[:] = [name for name in folders if Path(here, name).resolve() != skipped and name not in not_entered]
        for path in (Path(here, name) for name in found + links):
            count += 1
            _require_listable(count, str(root))
            status = path.lstat()
            problem = ""
            if not stat.S_ISREG(status.st_mode):
                problem = "It is a link or a device, which the grader does not follow."
            yield Submission(name_of(path), status.st_size, status.st_mtime, path.read_bytes, problem)


def _open(file: Path | io.BytesIO, name: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except _DAMAGE:
        raise UserError(f"{name} is not a whole zip archive: it is cut short or damaged.") from None


def _require_listable(count: int, name: str) -> None:
    if count > LISTING_LIMIT:
        raise UserError(f"{name} holds more than the limit of {LISTING_LIMIT:,} files.")


def _archive(archive: zipfile.ZipFile, name: str) -> Iterator[Submission]:
    _require_listable(len(archive.infolist()), name)
    for member in archive.infolist():
        text = member.filename
        is_unmarked = not member.flag_bits & 0x800
        if is_unmarked:  # macOS writes UTF-8 names without saying so
            with contextlib.suppress(UnicodeError):
                text = text.encode("cp437").decode()
        path = PurePosixPath(text.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or text[1:3] in (":/", ":\\"):
            raise UserError(f"{name} is refused: the path {text!r} leaves its folder.")
        if path.parts and not text.endswith(("/", "\\")):
            modified = time.mktime((*member.date_time, 0, 0, -1))
            opener = functools.partial(_member, archive, member)
            yield Submission(path, member.file_size, modified, opener, may_be_garbled=is_unmarked)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # bounded, in case the header understates the size


@functools.lru_cache(maxsize=2)  # files are read in order, and a class's zips would not fit in memory together
def _members_of(opener: Callable[[], bytes]) -> list[Submission]:
    return _fold_clutter(list(_archive(_open(io.BytesIO(opener()), "It"), "It")))


def _unwrap(outer: Submission) -> list[Submission]:
    """Open a student's own zip, one level deep. If it is damaged, only that student is affected."""
    if outer.path.suffix.lower() != ".zip" or outer.ignored:
        return [outer]

    def read_outer() -> bytes:
        return outer.read()

    def read_member(index: int) -> bytes:
        return _members_of(read_outer)[index].opener()

    try:
        members = _members_of(read_outer)
        if sum(m.size for m in members if m.named_as_notebook and m.size <= reading.LIMIT) > ARCHIVE_LIMIT / 10:
            raise UserError(f"Its notebooks unpack to more than the limit of {ARCHIVE_LIMIT / 1e10:g} GB.")
    except UserError as error:
        outer.problem = str(error)
        return [outer]
    if all(member.ignored for member in members):
        outer.problem = "It holds no notebook."
        return [outer]
    return [
        replace(
            member,
            path=outer.path / member.path,
            opener=functools.partial(read_member, index),
            may_be_garbled=outer.may_be_garbled,
        )
        for index, member in enumerate(members)
    ]
