"""Read the list of the class, and match each submission to a person on it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from labkit.classroom.grading import csv_files, names
from labkit.classroom.grading.names import Owner
from labkit.errors import UserError

CANVAS_TEST_STUDENT = "Student, Test"
HEADERS = "name (or first name and last name), id, login and email"  # for messages
# Headers are compared without case, spaces or punctuation.
_WHOLE_NAMES = ("student", "fullname", "studentname", "sortablename", "displayname", "name")
_FIRST_NAMES = ("firstname", "firstnames", "givenname", "givennames", "forename", "forenames", "first")
_LAST_NAMES = ("lastname", "surname", "familyname", "last")
_IDS = ("id", "identifier", "canvasid", "canvasuserid")
_LOGINS = ("sisloginid", "username", "login", "loginid", "netid", "email", "emailaddress", "mail")
_OTHER_IDS = ("sisuserid", "studentid", "studentnumber", "idnumber", "userid")


@dataclass(frozen=True)
class Person:
    name: str
    lms_id: str = ""
    is_moodles: bool = False  # A Moodle id is valid for only one assignment.
    aliases: tuple[str, ...] = ()  # logins, by which files may be named
    groups: tuple[str, ...] = ()
    is_late: bool = False  # according to a Moodle worksheet
    is_in_a_group: bool = False  # for certain. In a translated worksheet, `groups` holds whatever may be a group

    @property
    def lasting_id(self) -> str:
        return "" if self.is_moodles else self.lms_id

    @property
    def spellings(self) -> set[str]:
        """Return the comparable forms of the person's name and logins."""
        logins = [*self.aliases, *(alias.partition("@")[0] for alias in self.aliases)]
        return names.spellings(self.name) | set(map(names.comparable, logins))


def read(path: Path, encoding: str = "utf-8") -> list[Person]:
    """Read a roster: a table with names and perhaps ids, logins and groups, or just one student on each line."""
    lines = csv_files.Table(path, encoding).lines
    top = next((number for number, line in enumerate(lines[:20]) if _is_header(line)), None)  # A title may come first.
    if top is None:
        people = [_person_without_header(line, path) for line in lines]
    else:
        name_columns = _name_columns(lines[top], path)
        people = [person_on(line, lines[top].cells, name_columns) for line in lines[top + 1 :] if not _is_header(line)]
    people = [
        person for person in people if person.spellings and person.name and person.name.casefold() != "points possible"
    ]
    if not people:
        raise UserError(f"{path} names no student.")
    return list(dict.fromkeys(people))  # A student who is in two sections is listed twice.


def _is_header(line: csv_files.Line) -> bool:
    return any(names.comparable(cell) in _WHOLE_NAMES + _FIRST_NAMES + _LAST_NAMES for cell in line.cells)


def _name_columns(header: csv_files.Line, path: Path) -> list[int]:
    """Return the column of the whole name, or else the columns of the first name and the last name."""
    titles = [names.comparable(cell) for cell in header.cells]

    def column_of(wanted: tuple[str, ...]) -> list[int]:
        return [titles.index(title) for title in wanted if title in titles][:1]

    first = column_of(_FIRST_NAMES)
    last = column_of(_LAST_NAMES)
    whole = column_of(_WHOLE_NAMES)
    if first and last:
        return first + last
    if whole and titles[whole[0]] == "name":  # Beside one part of the name, this column holds the other part.
        return first + whole + last
    if not whole:
        raise UserError(f"{path} has a column for only one part of the name. The columns that are read are {HEADERS}.")
    return whole


def _person_without_header(line: csv_files.Line, path: Path) -> Person:
    """Read a line such as "Ada Obi", "Obi, Ada" or "Ada Obi, ao7@example.edu"."""
    logins = [cell for cell in line.cells if re.search(r"[@\d]", cell) and " " not in cell]
    name_parts = [cell for cell in line.cells if cell and cell not in logins]
    is_another_header = any(names.comparable(cell) in _IDS + _LOGINS + _OTHER_IDS for cell in line.cells)
    if len(name_parts) > 2 or is_another_header:
        raise UserError(f"{path} has no column of names that labkit knows. The columns that are read are {HEADERS}.")
    return Person(", ".join(name_parts or logins[:1]), aliases=tuple(logins))


def person_on(line: csv_files.Line, header: list[str], name_columns: list[int]) -> Person:
    titles = [names.comparable(title) for title in header]

    def under(*wanted: str) -> tuple[str, ...]:
        return tuple(line[column] for column, title in enumerate(titles) if title in wanted and line[column])

    written_id = re.sub(r"\.0+$", "", "".join(under(*_IDS)[:1]))  # A spreadsheet may save 71 as 71.0.
    is_moodles = "identifier" in titles
    aliases = under(*_LOGINS, *_OTHER_IDS)
    if is_moodles:
        written_id = re.sub(r"\D", "", written_id)
    name = " ".join(line[column] for column in name_columns).strip()
    return Person(name, written_id, is_moodles, aliases, under("group"))


def with_checked_ids(people: list[Person], owners: list[Owner]) -> list[Person]:
    """Return the people of a roster. If its ids are not Canvas's, they serve only as logins.

    A column named `id` often holds the university's numbers. The ids are Canvas's if they agree with the files' names.
    """
    by_id = {person.lasting_id: person for person in people}
    found = {(owner.canvas_id, names.comparable(owner.name)) for owner in owners if owner.canvas_id}
    agree = [name in by_id[canvas_id].spellings for canvas_id, name in found if canvas_id in by_id]
    if sum(agree) > len(agree) / 2:
        return people
    return [replace(p, lms_id="", aliases=(p.lms_id, *p.aliases)) if p.lasting_id else p for p in people]


def is_same(owner: Owner, person: Person) -> bool:
    """Return whether a Moodle file is this person's.

    Moodle numbers its groups too, so the name must match as well as the id. A group's name may come before it.
    """
    if owner.may_be_garbled and not person.is_in_a_group:
        return owner.lms_id == person.lms_id and person.is_moodles and not person.name.isascii()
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

    @property
    def is_moodles(self) -> bool:
        return any(person.is_moodles for person in self.people)

    def place_of(self, owner: Owner) -> int | None:
        """Return the owner's position on the roster, or None if it is not certain."""
        with_id = self._by_id.get(owner.lms_id, []) if owner.lms_id else []
        if owner.canvas_id and any(person.lasting_id for person in self.people):
            return with_id[0] if len(with_id) == 1 else None
        for place in with_id:
            if is_same(owner, self.people[place]):
                return place
        known = self.participant(owner)
        spellings = names.spellings(known.name) if known else {names.comparable(owner.name)}
        with_name = {place for spelling in spellings for place in self._by_name.get(spelling, [])}
        if len(with_name) > 1 and known:  # Namesakes differ in their email addresses.
            with_name = {place for place in with_name if set(self.people[place].aliases) & set(known.aliases)}
        return with_name.pop() if len(with_name) == 1 else None

    def members_of(self, owner: Owner) -> list[Person]:
        """Return the members of the owner, if it is a group."""
        own_name = names.comparable(owner.name)
        if self.place_of(owner) is not None or own_name in self._by_name:
            return []
        return [self.people[place] for place in self._by_group.get(own_name, [])]
