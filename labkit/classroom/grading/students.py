"""Give each student one name, which is the roster's, however their files were named."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from labkit.classroom.grading import names
from labkit.classroom.grading.csv_files import tidy
from labkit.classroom.grading.names import Owner
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.roster import CANVAS_TEST_STUDENT, Person, Roster
from labkit.classroom.grading.rows import Row


@dataclass(eq=False)
class Student:
    """A person on the roster, or a person who is not on it but has handed something in."""

    name: str
    owner: Owner  # how to find the student in a sheet, if there is no file of their own to go by
    is_on_roster: bool
    called: set[str]  # the comparable names, logins and ids by which an adjustment may refer to the student
    by_lab: dict[str, Row] = field(default_factory=dict)
    score: float = 0
    max_score: float = 0

    @property
    def percent(self) -> float:
        return tidy(100 * self.score / self.max_score) if self.max_score else 0


def group_key(result: Result) -> str:
    """Return the key under which the folder remembers a group's members. Groups may change from lab to lab."""
    return f"{result.meant_for}/{result.submission.owner.name}"


def identify(results: list[Result], roster: Roster, groups: dict[str, Any]) -> tuple[list[Student], list[Result]]:
    """Return the students, and a copy of each result under its student's name. A group's goes to each member."""
    on_roster = _from_roster(roster.people)
    others: dict[str, Student] = {}
    shared = _places_with_several_accounts(results, roster)

    def student_for(owner: Owner, label: str) -> Student:
        place = roster.place_of(owner)
        if place is not None and place not in shared:
            return on_roster[place]
        is_taken = any(student.name == label for student in on_roster)
        name = f"{label} (not on the roster)" if is_taken else label
        return others.setdefault(name, Student(name, Owner(owner.name), is_on_roster=False, called=set()))

    named = []
    for result in results:
        file = result.submission
        if result.status == "ignored":
            named.append(result)
        elif members := groups.get(group_key(result)):
            for name, lms_id in members:
                student = student_for(Owner(name, lms_id), name)
                student.called.add(names.comparable(name))
                named.append(replace(_under_name(result, student), group=file.student))
        else:
            student = student_for(file.owner, file.student)
            student.called |= {names.comparable(file.student), names.comparable(file.owner.name), file.owner.canvas_id}
            if file.owner.canvas_id:
                student.owner = replace(file.owner, late=False)
            named.append(_under_name(result, student))

    with_files = {result.submission.student for result in named}
    real = [student for student in on_roster if student.name in with_files or student.name != CANVAS_TEST_STUDENT]
    return real + list(others.values()), named


def _under_name(result: Result, student: Student) -> Result:
    return replace(
        result, submission=replace(result.submission, student=student.name), filed_as=result.submission.student
    )


def _from_roster(people: list[Person]) -> list[Student]:
    """Return a student for each person. Namesakes are told apart by an id or a login."""
    count_of = Counter(person.name for person in people)
    students = []
    for place, person in enumerate(people):
        name = person.name
        if count_of[name] > 1:
            ways_to_tell = [person.lasting_id, *person.aliases, person.lms_id, f"line {place + 1}"]
            name = f"{name} ({next(filter(None, ways_to_tell))})"
        called = person.spellings | {names.comparable(name), person.lasting_id}
        students.append(Student(name, Owner(person.name, person.lms_id), is_on_roster=True, called=called))
    return students


def _places_with_several_accounts(results: list[Result], roster: Roster) -> set[int | None]:
    """Return the places on the roster whose name fits two accounts of the LMS. Their work must not be merged."""
    accounts = defaultdict(set)
    for result in results:
        owner = result.submission.owner
        if owner.lms_id:
            scope = "the term" if owner.canvas_id else result.meant_for  # Moodle's ids are new for each lab.
            accounts[roster.place_of(owner), scope].add(owner.lms_id)
    return {place for (place, _), ids in accounts.items() if len(ids) > 1}
