"""Find the student that a file belongs to: from the LMS's name for it, or else its sub-folder, or else its own name."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

_MOODLE = re.compile(r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_file(_.*)?")
_CANVAS_ANONYMOUS = re.compile(r"(?P<late>late_)?(?P<name>anon_[^\W_]+)_((?P<upload>\d+)_)?.+", re.I)
_CANVAS = re.compile(r"(?P<name>[^\W\d][^/]*?)_(?P<late>late_)?(?P<id>\d+)_(?P<upload>\d+)_.+", re.I)
_WRAPPER = re.compile(r"submission|download|assignment|hand-?in|class|(?<![a-z])lab(?![a-z])", re.I)


@dataclass(frozen=True)
class Owner:
    name: str
    lms_id: str = ""
    late: bool = False
    upload: int = 0  # Canvas numbers its uploads in order
    may_be_garbled: bool = False  # The name is from a zip that does not say how its names are encoded.

    @property
    def canvas_id(self) -> str:
        """Return the Canvas id, which is the same all term. Moodle's ids change with each assignment."""
        return self.lms_id if self.upload else ""


def from_lms(parts: Sequence[str]) -> Owner | None:
    """Return the owner that Moodle or Canvas has written into a path, or None."""
    for part in parts:
        if found := _MOODLE.fullmatch(part):
            return Owner(found["name"].strip(), found["id"])
    for part in parts:
        # A student's own `lab_02_01_final.ipynb` has the same shape, but no id starts with a zero.
        found = _CANVAS_ANONYMOUS.fullmatch(part) or _CANVAS.fullmatch(part)
        if found and "." in part and not found.groupdict().get("id", "").startswith("0"):
            return Owner(found["name"], found.groupdict().get("id", ""), bool(found["late"]), int(found["upload"] or 0))
    return None


def owners(paths: Sequence[PurePosixPath], container: str) -> list[Owner]:
    """Return each file's owner. `paths` are relative to the folder or archive whose stem is `container`."""
    split_paths = [tuple(unicodedata.normalize("NFC", part) for part in path.parts) for path in paths]
    while _has_wrapper(split_paths, container):
        split_paths = [parts[1:] for parts in split_paths]
    return [from_lms(parts) or _from_path(parts) for parts in split_paths]


def _from_path(parts: Sequence[str]) -> Owner:
    is_in_a_folder = len(parts) > 1
    return Owner(parts[0].removesuffix(".zip") if is_in_a_folder else PurePosixPath(parts[0]).stem)


def _has_wrapper(split_paths: list[tuple[str, ...]], container: str) -> bool:
    """Return whether one folder holds everything, and that folder is not itself a student's."""
    tops = {parts[0] for parts in split_paths}
    if len(tops) != 1 or any(len(parts) < 2 for parts in split_paths) or from_lms(list(tops)):
        return False
    top = split_paths[0][0]
    below = {parts[1] for parts in split_paths}
    unlike_labs = [
        name
        for name in below
        if not re.match(r"\d|lab|untitled", name, re.I) and PurePosixPath(name).suffix.lower() in ("", ".ipynb")
    ]
    named_like_its_archive = top == container and len(below) > 1
    named_like_a_class = _WRAPPER.search(top) is not None
    holds_several_students = len(unlike_labs) > 1
    return named_like_its_archive or named_like_a_class or holds_several_students


def labels(owners_and_labs: Sequence[tuple[Owner, str]]) -> list[str]:
    """Return the name to show for each file's owner. If two students have the same name, their ids are added."""
    name_of_id: dict[str, str] = {}  # a student who changes their name stays one student
    ids = defaultdict(set)
    names = []
    for owner, lab in owners_and_labs:
        name = name_of_id.setdefault(owner.canvas_id, owner.name) if owner.canvas_id else owner.name
        names.append((name, "" if owner.canvas_id else f"in lab {lab}"))
        if owner.lms_id:
            ids[names[-1]].add(owner.lms_id)
    return [
        f"{key[0]} ({owner.lms_id})" if owner.lms_id and len(ids[key]) > 1 else key[0]
        for key, (owner, _) in zip(names, owners_and_labs, strict=True)
    ]


def folder_name(student: str) -> str:
    """Return a folder name that is safe on any file system, and is different for each student."""
    plain = re.sub(r"[^\w-]+", "_", student).strip("_-")[:60]
    if plain == student and student.islower() and student.isascii():
        return plain
    return f"{plain or 'student'}-{hashlib.sha256(student.encode(errors='replace')).hexdigest()[:6]}"


def comparable(name: str) -> str:
    """Return a name without case, accents or punctuation, so that "Núñez, Ana" equals "nunezana"."""
    return "".join(c for c in unicodedata.normalize("NFKD", name).casefold() if c.isalnum())


def spellings(name: str) -> set[str]:
    """Return the `comparable` forms of "Doe, Jane" or "Jane Doe", with either part first."""
    words = name.replace(",", " ").split()  # Either part may have several words.
    return {comparable("".join(words[cut:] + words[:cut])) for cut in range(len(words))} - {""}
