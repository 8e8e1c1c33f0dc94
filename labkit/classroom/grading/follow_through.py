"""Give follow-through credit: judge a failed answer again, with the right earlier answers in place of wrong ones.

The student's code can read the right answers that run beside it. So the exercises are taken in the lab's order, and
a run holds only answers whose marks are already final. Nothing that such a run prints or raises is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from labkit.checks.verdicts import CaseResult, Verdict
from labkit.classroom.grading import assembly

Judge = Callable[[Any], dict[str, Verdict]]  # It is given an assembled notebook, and returns its verdicts.


def give(
    submitted: Any, lab: str, verdicts: dict[str, Verdict], answers_of: Callable[[str], dict[str, str]], judge: Judge
) -> list[str]:
    """Update the verdicts of the answers that call a wrong earlier answer. Return remarks for the student."""
    if all(verdict.passed or not verdict.attempted for verdict in verdicts.values()):
        return []
    answer_names = {question.exercise: question.name for question in assembly.clean(lab).questions}
    remarks = []
    wrong: list[str] = []  # the earlier exercises that have failed
    for exercise, verdict in verdicts.items():
        used = []
        if wrong and verdict.attempted and not verdict.passed:
            needed = assembly.names_needed(submitted, lab, exercise)
            used = [other for other in wrong if answer_names[other] in needed]
        if used and (right := answers_of(lab)):
            replacements = [right[other] for other in wrong]
            notebook = assembly.assemble(submitted, lab, only=exercise, replacements=replacements)
            retried = judge(notebook)[exercise]
            names = " and ".join(answer_names[other] for other in used)
            if retried.score > verdict.score:
                verdicts[exercise] = _without_output(retried, names)
                remarks.append(
                    f"{exercise} was also checked with a correct {names} in place of yours. "
                    "It scores more that way, and that score counts."
                )
            else:
                for case in verdict.failures:
                    case.hint = case.mistake = _still_fails(names)
        if not verdicts[exercise].passed:
            wrong.append(exercise)
    return remarks


def _still_fails(names: str) -> str:
    return (
        f"Your answer uses {names}, which does not pass its own check. It also fails with a correct {names}, so it "
        f"has a mistake of its own. Fix {names} first, and the check in your notebook will then show that mistake."
    )


def _without_output(verdict: Verdict, names: str) -> Verdict:
    """Keep only which cases passed. A hint can quote the student's exception, and so the right answer."""
    cases = []
    for case in verdict.cases:
        hint = "" if case.passed else _still_fails(names)
        cases.append(CaseResult(case.name, case.passed, hint, kind=case.kind))
    return Verdict(verdict.exercise, cases)
