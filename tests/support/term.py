"""A term in one folder. The checks are stood in for, so that whole terms take a moment."""

import re

import labkit
from labkit.classroom import reading
from labkit.classroom.grading import sandbox, worker
from tests.support.classroom import code, save, table

CANVAS = (
    "Student,ID,SIS User ID,Section,Quiz 1 (70),Collectives lab (71),Lab 2 (72),Current Score\r\n"
    "    Points Possible,,,,5.00,10.00,20.00,(read only)\r\n"
    '"Núñez, Ana",1,007,=A,3.00,,,\r\n'
    '"Li, Bo",2,"008",A,EX,EX,,\r\n'
    '"Doe, Cy",3,009,A,3.50,9.75,,\r\n'
    '"Absent, Al",4,010,A,,\r\n'
)
MOODLE = (
    "Identifier;Full name;Status;Group;Grade;Maximum Grade;Grade can be changed;Feedback comments\n"
    "Participant 7;Student One;Submitted;Team Blue;;100,00;Yes;- good start\n"
    "Participant 31;Student Two;Submitted;Team Red;;100,00;Yes;\n"
    "Participant 32;Student Three;Submitted;Team Red;;100,00;Yes;\n"
    "Participant 33;Student Four;Submitted;Team Red;;100,00;No;\n"
)


def work(score, lab="01", why="Because.", **more):
    """What the stand-in gives this many of 10 points: 4 for `first`, and 6 for `second`."""
    return {"cells": [code(f"# Lab {lab} · {score} {why}")], "lab": lab, "score": score, "why": why, **more}


class Course:
    def __init__(self, folder, cli):
        self.folder, self.cli, self.out = folder, cli, folder / "grades"
        self.downloads, self.is_broken, self.bonus = 0, False, 0
        self.added_exercises = []  # by a later labkit

    def stand_in(self, monkeypatch):
        monkeypatch.setattr(worker.Worker, "mark", lambda _, data, **request: self.mark(data, **request))
        monkeypatch.setattr(sandbox, "landlock_version", lambda: 6)
        return self

    def mark(self, data, name, lab, **_):
        if self.is_broken:
            return {"status": "error", "reason": "A fault."}, None
        source = reading.parse(data, name).cells[0].source
        number, score, why = re.fullmatch(r"# Lab (\d+) · (\d+) (.*)", source).groups()
        if lab not in (None, number):
            return {"status": "other lab", "lab": number, "reason": "It is another lab."}, None
        cases = [{"name": str(i), "passed": i < int(score) + self.bonus, "hint": "Sum, not mean."} for i in range(10)]
        verdicts = [
            {"exercise": name, "cases": own, "attempted": why != "Untouched." and (why, name) != ("Shorter.", "second")}
            for name, own in [("first", cases[:4]), ("second", cases[4:]), *self.added_exercises]
        ]
        answers = [{"name": "review_why", "question": "**1.** Why?", "points": 2, "text": why}]
        record = {
            "status": "graded",
            "lab": number,
            "edition": labkit.__version__,
            "verdicts": verdicts,
            "answers": answers,
            "unasked": ["second"] if why == "Shorter." else [],
        }
        return record | {"text_sha256": source}, "{}"

    def grade(self, files=None, *words, status=0):
        """`files` is a new download, or the folder of an old one."""
        source = [files] if files else []
        if isinstance(files, dict):
            self.downloads += 1
            source = [self.folder / f"download{self.downloads}"]
            for name, notebook in files.items():
                save(source[0] / name, notebook)
        found, out, err = self.cli("grade", *source, "--out", self.out, *words)
        assert found == status, err
        return out + err

    def adjust(self, text, header="student,lab,exercise,score,extension,excused,late,note", **options):
        (self.out / "adjustments.csv").write_text(f"{header}\n{text}\n")
        return self.grade(**options)

    def sheet(self, text, encoding="utf-8"):
        return "--sheet", save(self.folder / "export.csv", text.encode(encoding)), "--encoding", encoding

    def read(self, name):
        (path,) = self.out.glob(name)
        return path.read_bytes().decode()

    @property
    def book(self):
        """The gradebook's lines, without those of missing work."""
        return [line for line in self.whole_book if not line.endswith(" missing")]

    @property
    def whole_book(self):
        lines = []
        for row in table(self.out / "gradebook.csv"):
            grade = f"{row['score']}/{row['max_score']}" if row["score"] else row["status"]
            lines.append(" ".join(filter(None, [row["student"], row["lab"], grade, row["flags"]])))
        return lines
