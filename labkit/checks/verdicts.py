"""The result of a check, and how it is shown as text, as HTML and as data."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from labkit.checks import hints
from labkit.palette import GREEN, GREY, RED

MIME = "application/vnd.labkit.check+json"


# Why a case failed. Programs read the kind, and people read the hint.
Kind = Literal[
    "",  # The case passed, or its result was stored without a kind.
    "wrong",  # The answer ran, and its result is wrong.
    "not run",  # The answer is missing, or the case was skipped.
    "exception",  # The answer raised an exception, or ended its process.
    "collectives",  # The ranks did not make matching calls.
    "timeout",
    "memory",  # The grader stopped the answer at its memory limit.
    "killed",  # A process was killed. The answer or the machine may be at fault.
    "shortage",  # The system ran short of something, such as ports. The answer or the machine may be at fault.
    "machine",  # The machine is certainly at fault, as with a full disk.
]
DOUBTFUL: tuple[Kind, ...] = ("killed", "shortage")


@dataclass
class CaseResult:
    name: str
    passed: bool
    hint: str = ""
    printed: str = ""  # what the answer printed, kept for a case that failed
    kind: Kind = ""
    mistake: str = ""  # the same for all the students who made this mistake. If it is empty, the hint serves

    @property
    def mistake_without_numbers(self) -> str:
        """Return a text that is equal for two cases whose hints differ only in their numbers."""
        return re.sub(r"\[[-\d.,e+ ]*\]|-?\d[\d.,e+-]*", "", self.mistake or self.hint)


@dataclass(repr=False)
class Verdict:
    exercise: str
    cases: list[CaseResult]
    attempted: bool = True
    lacks: str | None = None  # the library without which the answer could not be checked

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Verdict:
        cases = [CaseResult(**case) for case in data["cases"]]
        return cls(data["exercise"], cases, data["attempted"], data.get("lacks"))

    @property
    def score(self) -> int:
        return sum(case.passed for case in self.cases)

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if not case.passed]

    @property
    def passed(self) -> bool:
        return self.score == len(self.cases)

    @property
    def headline(self) -> str:
        if self.lacks:
            return f"{self.exercise}: skipped, because its check needs {self.lacks}, which is not installed here"
        if not self.attempted:
            return f"{self.exercise}: not attempted"
        return f"{self.exercise}: {self.score} of {len(self.cases)} cases pass"

    def _lines(self) -> list[tuple[CaseResult, str]]:
        """Return each case with its explanation. Each mistake, and what the answer printed, are shown only once."""
        lines: list[tuple[CaseResult, str]] = []
        printed = False
        first_case_with: dict[str, CaseResult] = {}
        for case in self.cases if self.attempted else []:
            text = case.hint
            first = first_case_with.setdefault(case.mistake_without_numbers, case)
            if text and first is not case:
                text = f'This fails in the same way as "{first.name}".'
            if case.printed and not printed:
                text = f"{text}\nYour code printed:\n{case.printed.rstrip()}"
                printed = True
            lines.append((case, text))
        return lines

    def _where_to_turn(self) -> str:
        if self.passed or not self.attempted or not hints.ladder(self.exercise):
            return ""
        return (
            f'If you are stuck, open the hints below this check in the notebook, or run labkit.hint("{self.exercise}").'
        )

    def __repr__(self) -> str:
        lines = [self.headline]
        for case, text in self._lines():
            lines.append(f"  {'pass' if case.passed else 'FAIL'}  {case.name}")
            lines += [f"        {line}" for line in text.splitlines()]
        if advice := self._where_to_turn():
            lines.append(f"  {advice}")
        return "\n".join(lines)

    def to_html(self) -> str:
        colour = GREEN if self.passed else RED
        if not self.attempted:
            colour = GREY
        rows = []
        for case, text in self._lines():
            mark = f'<b style="color:{GREEN if case.passed else RED}">{"✓" if case.passed else "✗"}</b>'
            rows.append(f"<div>{mark} {html.escape(case.name)}</div>")
            if text:
                style = "margin:2px 0 6px 1.3em;white-space:pre-wrap;overflow-wrap:anywhere"
                rows.append(f'<pre style="{style}">{html.escape(text)}</pre>')
        if advice := self._where_to_turn():
            rows.append(f'<div style="margin-top:6px"><i>{html.escape(advice)}</i></div>')
        box = f"border-left:4px solid {colour};padding:4px 12px;line-height:1.5"
        return f'<div style="{box}"><b>{html.escape(self.headline)}</b>{"".join(rows)}</div>'

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": repr(self), "text/html": self.to_html(), MIME: asdict(self)}


def shown_in(cells: Iterable[Any]) -> list[Verdict]:
    """Return the verdicts that are among the outputs of these cells."""
    bundles = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    return [Verdict.from_dict(bundle[MIME]) for bundle in bundles if MIME in bundle]
