"""No order of downloads, adjustments, undos, refusals and kills gives a wrong grade. A plain model says what is right."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from labkit.cli import main
from tests.support.classroom import save, table
from tests.support.term import Course, work

IDS = {"Ana": 1, "Bo": 2, "Cy": 3}
SHEET = "Student,ID,Section,Lab 1 (7),Lab 2 (8)\nPoints Possible,,,100,100\nAna,1,A,,\nBo,2,A,,\nCy,3,A,,\n"
students = st.sampled_from(sorted(IDS))
labs = st.sampled_from(["01", "02"])
handed_in = st.dictionaries(students, st.tuples(st.integers(0, 10), st.booleans()), min_size=1)  # (score, is late)
kills = st.none() | st.integers(0, 14) | st.integers(0, 60)  # how many files are written before the kill


class Killed(BaseException):
    pass


def cli(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return status, out.getvalue(), err.getvalue()


class Events(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.patch = self.stack.enter_context(pytest.MonkeyPatch.context())
        self.course = Course(Path(self.stack.enter_context(tempfile.TemporaryDirectory())), cli).stand_in(self.patch)
        self.uploads = 0
        self.downloads = []  # each is {(student, lab): (score, is late)}
        self.penalty = 0
        self.marks = {}  # of the written answer, by (student, lab)
        self.overrides = {}  # (points, the maximum at that time), by (student, lab)

    def teardown(self):
        self.stack.close()

    # The model

    def shares(self):
        counting = {}
        for download in self.downloads:
            counting |= download
        shares = {}
        for key, (score, is_late) in counting.items():
            share = (score + self.marks[key]) / 12 if key in self.marks else score / 10
            shares[key] = share * (1 - self.penalty / 100) if is_late else share
        for (student, lab), (points, out_of) in self.overrides.items():
            if any(lab == graded for _, graded in counting):
                shares[student, lab] = points / out_of
        return shares

    # The commands

    def run(self, *words, kill=None):
        """Run a command. If it is killed, run it again, as a person would."""
        before = self.shown()
        said = ""
        if kill is not None:
            is_killed, said = self.run_until_killed(words, kill)
        if kill is None or is_killed:
            status, out, err = cli("grade", "--out", self.course.out, *words)
            assert status == 0, err
            said += out
        assert "edited" not in said and not list(self.course.out.rglob("*.edited-*"))
        for (student, lab), grade in before.items():
            is_listed = f"{student}, lab {lab}: was {grade}, and is now" in said
            assert is_listed == (self.shown().get((student, lab)) != grade), said

    def run_until_killed(self, words, writes):
        left = iter(range(writes))
        replace = os.replace

        def dying(*paths):
            if next(left, None) is None:
                raise Killed
            replace(*paths)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", dying)
            try:
                return False, cli("grade", "--out", self.course.out, *words)[1]
            except Killed:
                return True, ""

    def shown(self):
        path = self.course.out / "gradebook.csv"
        rows = table(path) if path.exists() else []
        return {(row["student"], row["lab"]): f"{row['score']} of {row['max_score']}" for row in rows if row["score"]}

    def new_download(self, lab, work_of):
        folder = self.course.folder / f"download{self.uploads}"
        for student, (score, is_late) in work_of.items():
            self.uploads += 1
            late = "LATE_" if is_late else ""
            save(folder / f"{student.lower()}_{late}{IDS[student]}_{self.uploads}_a.ipynb", work(score, lab))
        return folder

    def write_adjustments(self, *more):
        lines = [f"{student},{lab},review_why,{mark}" for (student, lab), mark in self.marks.items()]
        lines += [f"{student},{lab},,{points}" for (student, lab), (points, _) in self.overrides.items()]
        (self.course.out / "adjustments.csv").write_text("\n".join(["student,lab,exercise,score", *lines, *more]))

    @initialize(lab=labs, work_of=handed_in, kill=kills)
    def begin(self, lab, work_of, kill):
        self.run(self.new_download(lab, work_of), *self.course.sheet(SHEET), kill=kill)
        self.downloads.append({(student, lab): value for student, value in work_of.items()})

    @rule(lab=labs, work_of=handed_in, penalty=st.sampled_from([None, 0, 50]), kill=kills)
    def download(self, lab, work_of, penalty, kill):
        words = [] if penalty is None else ["--late-penalty", penalty]
        self.run(self.new_download(lab, work_of), *words, kill=kill)
        self.downloads.append({(student, lab): value for student, value in work_of.items()})
        self.penalty = self.penalty if penalty is None else penalty

    @precondition(lambda self: self.downloads)
    @rule(kill=kills)
    def undo(self, kill):
        self.run("--undo", kill=kill)
        self.downloads.pop()

    @rule(student=students, lab=labs, mark=st.integers(0, 2), kill=kills)
    def mark(self, student, lab, mark, kill):
        self.marks[student, lab] = mark
        self.write_adjustments()
        self.run(kill=kill)

    @rule(student=students, lab=labs, points=st.integers(0, 10), kill=kills)
    def override(self, student, lab, points, kill):
        rows = [row for row in table(self.course.out / "gradebook.csv") if row["lab"] == lab]
        if not rows or self.overrides.get((student, lab), [None])[0] == points:
            return
        graded = {key for download in self.downloads for key in download if key[1] == lab}
        has_the_question = (student, lab) in self.marks if (student, lab) in graded else graded & self.marks.keys()
        self.overrides[student, lab] = (points, 12 if has_the_question else 10)
        self.write_adjustments()
        self.run(kill=kill)

    @precondition(lambda self: self.downloads)
    @rule(cause=st.sampled_from(["typo", "misspelt exercise", "sheet"]), is_undo=st.booleans(), work_of=handed_in)
    def refusal(self, cause, is_undo, work_of):
        student, lab = next(iter(self.downloads[0]))
        words = ["--undo"] if is_undo and len(self.downloads) > 1 else [self.new_download(lab, work_of)]
        words += ["--late-penalty", 77, "--seed", 5, "--roster", save(self.course.folder / "r.csv", b"name\nZed\n")]
        if cause == "sheet":
            words += self.course.sheet(SHEET.replace("100", "many"))
        else:
            self.write_adjustments(f"{IDS[student]},{lab},{'frist,1' if cause == 'misspelt exercise' else ',ten'}")
        kept = [self.course.out / name for name in ("records/term.json", "gradebook.csv", "upload.csv", "index.html")]
        before = [path.read_bytes() for path in kept]
        assert cli("grade", "--out", self.course.out, *words)[0] == 2
        assert [path.read_bytes() for path in kept] == before
        self.write_adjustments()
        self.run()

    @invariant()
    def the_sheet_is_right(self):
        uploaded = {}
        for row in table(self.course.out / "upload.csv")[1:]:
            cells = {"01": row["Lab 1 (7)"], "02": row["Lab 2 (8)"]}
            uploaded |= {(row["Student"], lab): float(cell) / 100 for lab, cell in cells.items() if cell}
        assert uploaded == pytest.approx(self.shares(), abs=1e-4)


TestEvents = Events.TestCase
TestEvents.settings = settings(max_examples=25, stateful_step_count=12)
