"""The roster and the sheet of one run: those that its options name, or else the folder's copies of the last ones."""

from __future__ import annotations

from dataclasses import asdict

from labkit.classroom.grading import roster, students, upload
from labkit.classroom.grading.gradebook import Gradebook
from labkit.classroom.grading.memory import Memory
from labkit.classroom.grading.options import Options
from labkit.classroom.grading.records import Records
from labkit.classroom.grading.results import Result
from labkit.classroom.grading.roster import Person, Roster
from labkit.classroom.grading.rows import Row
from labkit.classroom.grading.sheets import Sheet
from labkit.classroom.grading.upload import Upload
from labkit.errors import UserError


class ClassLists:
    def __init__(self, options: Options, memory: Memory, records: Records) -> None:
        self.options = options
        self.memory = memory
        self.people: list[Person] = []  # of the roster
        self.sheet: Sheet | None = None

        if options.roster:
            self.people = roster.read(options.roster, options.encoding)
            memory.roster = {"name": records.keep_table(options.roster), "encoding": options.encoding}
        elif memory.roster:
            self.people = roster.read(records.folder / memory.roster["name"], memory.roster["encoding"])

        if options.sheet:
            self.sheet = Sheet(options.sheet, options.encoding)
            if options.column:
                self.sheet.points_of(self.sheet.column_named(options.column))
            elif self.sheet.is_moodles:
                self.sheet.points_of(self.sheet.titles[0])
            memory.sheet = {"name": records.keep_table(options.sheet), "encoding": options.encoding}
            memory.overwrite = options.overwrite
        elif memory.sheet:
            self.sheet = Sheet(records.folder / memory.sheet["name"], memory.sheet["encoding"])
        if self.sheet and self.sheet.is_moodles:
            memory.participants |= {person.lms_id: asdict(person) for person in self.sheet.roster.people}

    def roster(self, results: list[Result]) -> Roster:
        """Return the class. Without a roster, it is the sheet's students."""
        if self.people:
            people = roster.with_checked_ids(self.people, [result.submission.owner for result in results])
        else:
            people = self.sheet.roster.people if self.sheet else []
        return Roster(people, [Person(**fields) for fields in self.memory.participants.values()])

    def remember_groups(self, results: list[Result], of_this_download: list[Result]) -> None:
        """Remember who was in each group that has handed in, because a later sheet may have other groups."""
        lists = [self.roster(results)]
        if self.sheet:
            lists.insert(0, self.sheet.roster)
        own_ids = {person.lms_id for person in lists[0].people}
        for result in results:
            key = students.group_key(result)
            known = self.memory.groups.get(key, [])
            is_the_same_worksheet = any(lms_id and lms_id in own_ids for _, lms_id in known) and lists[0].is_moodles
            is_for_this_lab = self.options.sheet is not None and (result in of_this_download or is_the_same_worksheet)
            if known and not is_for_this_lab:
                continue
            members = next(filter(None, (each.members_of(result.submission.owner) for each in lists)), [])
            if members:
                self.memory.groups[key] = [[person.name, person.lms_id] for person in members]

    def warnings_about(self, book: Gradebook) -> list[str]:
        strangers = sorted(student.name for student in book.students if not student.is_on_roster)
        if not self.people or not strangers:
            return []
        return [
            f"The roster has nobody who is certainly {'; '.join(strangers[:10])}{'; ...' if strangers[10:] else ''}. "
            f"Files are matched by these columns of the roster: {roster.HEADERS}."
        ]

    def fill_sheet(self, book: Gradebook, own: list[Row], changed_labs: set[str]) -> Upload:
        """Fill in the sheet. Without --sheet, the last sheet is filled in again, so it always matches the gradebook."""
        if self.sheet is None:
            return Upload(None)
        if self.options.sheet:
            self.memory.labs_of_sheet = upload.labs_for(self.sheet, book, own, self.options.lab)
            return upload.fill(self.sheet, book, self.memory, self.options.column, changed_labs)

        try:
            filled = upload.fill(self.sheet, book, self.memory, None, changed_labs)
        except UserError as error:
            return Upload(None, remarks=[f"The last --sheet cannot be filled in, so there is no upload.csv. {error}"])
        if not filled.changes and not changed_labs:  # The remarks are the same as in the last run.
            return Upload(filled.content, remarks=filled.elsewhere)
        filled.remarks.append("upload.csv is filled in from the last --sheet. If that sheet is old, export a new one.")
        return filled
