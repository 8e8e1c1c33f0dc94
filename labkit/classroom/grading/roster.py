"""Read the list of the class, and match each submission to a person on it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from labkit.classroom.grading import csv_files, names
from labkit.classroom.grading.names import Owner
from labkit.errors import UserError

_NAME_HEADERS = ("student", "name", "full name", "student name")
CANVAS_TEST_STUDENT = "Student, Test"
_ALIAS_HEADERS = ("sis login id", "sis user id", "username", "login", "email", "email address")


@dataclass(frozen=True)
class Person:
    name: str
    lms_id: str = ""
    is_moodles: bool = False  # A Moodle id is valid for only one assignment.
    aliases: tuple[str, ...] = ()  # logins, by which files may be named
    groups: tuple[str, ...] = ()
    is_late: bool = False  # according to a Moodle worksheet

    @property
    def lasting_id(self) -> str:
        return "" if self.is_moodles else self.lms_id

    @property
    def spellings(self) -> set[str]:
        """Return the comparable forms of the person's name and logins."""
        logins = [*self.aliases, *(alias.partition("@")[0] for alias in self.aliases)]
        return names.spellings(self.name) | set(map(names.comparable, logins))


def read(path: Path, encoding: str = "utf-8") -> list[Person]:
    """Read a roster: a table with names and perhaps ids, logins and groups, or just one name on each line."""
    lines = csv_files.Table(path, encoding).lines
    for top, line in enumerate(lines[:20]):  # a title may stand above the header
        if {cell.casefold() for cell in line.cells} & {*_NAME_HEADERS, "first name"}:
            lines = lines[top:]
            break
    header = [cell.casefold() for cell in lines[0].cells] if lines else []
    name_columns = [header.index(name) for name in _NAME_HEADERS if name in header][:1]
    if not name_columns:
        name_columns = [header.index(name) for name in ("first name", "last name", "surname") if name in header]
    if not name_columns:
        if any(len(line.raw) > 2 for line in lines):
            raise UserError(f"{path} has no column named {' or '.join(_NAME_HEADERS[:3])}.")
        people = [Person(", ".join(filter(None, line.cells))) for line in lines]
    else:
        people = [person_on(line, header, name_columns) for line in lines[1:]]
        people = [person for person in people if person.name and person.name.casefold() != "points possible"]
    if not people:
        raise UserError(f"{path} names no student.")
    return people


def person_on(line: csv_files.Line, header: list[str], name_columns: list[int]) -> Person:
    def under(*titles: str) -> tuple[str, ...]:
        return tuple(line[i] for i, title in enumerate(header) if title in titles and line[i])

    lms_id = re.sub(r"\.0+$|\D", "", "".join(under("id", "identifier")[:1]))
    name = " ".join(line[column] for column in name_columns).strip()
    return Person(name, lms_id, "identifier" in header, under(*_ALIAS_HEADERS), under("group"))


def is_same(owner: Owner, person: Person) -> bool:
    """Return whether a Moodle file is this person's.

    Moodle numbers its groups too, so the name must match as well as the id. A group's name may come before it.
    """
    own_name = names.comparable(owner.name)
    return owner.lms_id == person.lms_id and any(map(own_name.endswith, names.spellings(person.name)))


class Roster:
    def __init__(self, people: list[Person], participants: Iterable[Person] = ()) -> None:
        """`participants` are the lines of all the term's Moodle worksheets, each of which gives a student a new id."""
        self.people = people
        self._participants = {person.lms_id: person for person in participants}
        self._by_id: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_group: dict[str, list[int]] = defaultdict(list)
        for place, person in enumerate(self.people):
            self._by_id[person.lms_id].append(place)
            for spelling in person.spellings:
                self._by_name[spelling].append(place)
            for group in person.groups:
                self._by_group[names.comparable(group)].append(place)

    def participant(self, owner: Owner) -> Person | None:
        """Return the owner's line in a Moodle worksheet, if there is one."""
        person = self._participants.get(owner.lms_id)
        return person if person and not owner.canvas_id and is_same(owner, person) else None

    def owner_called(self, text: str) -> Owner:
        """Return the student that an instructor means by an id, a login or a name."""
        with_id = [person for person in self.people if text and person.lasting_id == text]
        return Owner(with_id[0].name, text) if len(with_id) == 1 else Owner(text)

    def places_of(self, owner: Owner) -> list[int]:
        """Return the roster position of this owner, or of each member of a group. Return none if it is uncertain."""
        own_name = names.comparable(owner.name)
        with_id = self._by_id.get(owner.lms_id, []) if owner.lms_id else []
        if owner.canvas_id and any(person.lms_id and not person.is_moodles for person in self.people):
            return with_id if len(with_id) == 1 else []
        for place in with_id:
            if is_same(owner, self.people[place]):
                return [place]
        with_name = self._by_name.get(own_name, [])
        if len(with_name) > 1 and (known := self.participant(owner)):  # namesakes differ in their email addresses
            with_name = [place for place in with_name if set(self.people[place].aliases) & set(known.aliases)]
        if with_name:
            return with_name if len(with_name) == 1 else []
        return self._by_group.get(own_name, [])
