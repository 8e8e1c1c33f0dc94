"""What a grading folder remembers from one run to the next, beside its list of files."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Memory:
    # The options that last
    seed: int
    late_penalty: float = 0
    roster: dict[str, str] = field(default_factory=dict)  # the `name` of the folder's copy, and its `encoding`
    sheet: dict[str, str] = field(default_factory=dict)  # the same for the last sheet
    labs_of_sheet: list[str] = field(default_factory=list)  # the labs that the last sheet was given for
    overwrite: bool = False

    # What the grades depend on
    editions: dict[str, Any] = field(default_factory=dict)  # by lab: the edition that was assigned
    marks: dict[str, Any] = field(default_factory=dict)  # for each score in adjustments.csv: what it was given to
    participants: dict[str, Any] = field(default_factory=dict)  # by id: the lines of all the Moodle worksheets
    groups: dict[str, Any] = field(default_factory=dict)  # by lab and group: its members at that time

    # What earlier runs did to the sheets
    columns: dict[str, str] = field(default_factory=dict)  # by lab: the title of the column that takes it
    entered: dict[str, list[str]] = field(default_factory=dict)  # by cell: the grades that labkit has put there

    # What the instructor has been told
    published: list[dict[str, Any]] = field(default_factory=list)  # each row's grade in the last gradebook
    listed: dict[str, str] = field(default_factory=dict)  # by cell of the sheet: the last change that was listed
    unreported: list[str] = field(default_factory=list)  # the changes of a run that has not yet printed them
    is_undoing: bool = False  # That run was an --undo.
