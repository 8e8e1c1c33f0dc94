"""Other answers than ours: the mistakes and styles in each lab's mistakes.py. test_runs.py judges our own answers."""

import dataclasses

import pytest

import labkit
from labkit import labs
from labkit.checks import answers, judging
from labkit.checks.trial import Trial
from labkit.labs.common.answers import load_answers
from tests.support import ROOT
from tests.support.answers import BLANK, EXERCISES, answer, each_lab, exercises_of, lab_of, replacing, solution


def listed(table):
    """Return a test's parameters for each entry in the labs' MISTAKES or STYLES."""
    found = []
    for lab in labs.everything().values():
        for exercise, entries in getattr(lab.module("mistakes"), table, {}).items():
            found += [pytest.param(exercise, entry, id=f"{lab.name}-{exercise}") for entry in entries]
    return found


def judge(exercise, given, seed):
    """Judge as `labkit.check` does, but do not judge the earlier answers that this one calls: they are ours."""
    return judging.judge(exercise, answers.pack(exercise, given), seed)


def first_failure(exercise, given, only_case=None):
    for name, arguments in exercise.cases.items():
        if only_case in (None, name):
            verdict = judge(dataclasses.replace(exercise, cases={name: arguments}), given, seed=2)
            if not verdict.passed:
                return verdict
    return None


@pytest.mark.slow
@pytest.mark.parametrize("exercise", EXERCISES, ids=lambda exercise: f"{lab_of(exercise).name}-{exercise}")
def test_doing_nothing_earns_nothing(exercise):
    verdict = judge(EXERCISES[exercise], answer(exercise, solution(r"\1pass")), seed=1)
    assert verdict.score == 0 and verdict.attempted


@pytest.mark.slow
@pytest.mark.parametrize(("exercise", "mistake"), listed("MISTAKES"))
def test_a_mistake_fails_with_its_hint(exercise, mistake):
    old, new, hint, *case = mistake
    verdict = first_failure(EXERCISES[exercise], answer(exercise, replacing(old, new)), *case)
    assert verdict, "no case fails this wrong answer"
    assert hint in repr(verdict), "if a later case gives the hint, add that case's name to the mistake"


@pytest.mark.slow
@pytest.mark.parametrize(("exercise", "style"), listed("STYLES"))
def test_another_right_answer_gets_full_marks(exercise, style):
    verdict = judge(EXERCISES[exercise], answer(exercise, replacing(*style)), seed=3)
    assert verdict.passed, verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "exercise",
    [name for name, exercise in EXERCISES.items() if exercise.small is not None],
    ids=lambda exercise: f"{lab_of(exercise).name}-{exercise}",
)
def test_our_answer_passes_the_small_case_that_is_shown(exercise):
    found = EXERCISES[exercise]
    trial = Trial(
        found, answers.pack(found, answer(exercise)), 1, judging.SECONDS, is_shown=True, has_whole_numbers=True
    )
    result = judging.try_case(trial, "small", found.small).result
    assert result.passed, result.hint


def outside_id(path):
    return f"{lab_of(path.stem.partition('__')[0]).name}-{path.stem}"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.parent.glob("shared/cases/answers/*/*.py")), ids=outside_id)
def test_the_outside_answers_are_judged_rightly(path):
    def in_its_cell(ours):
        magic = ours.partition("\n")[0] + "\n" if ours.startswith("%%writefile") else ""
        return magic + path.read_text()

    exercise = path.stem.partition("__")[0]
    verdict = labkit.check(exercise, answer(exercise, in_its_cell), seed=4)
    assert verdict.attempted and verdict.passed == (path.parent.name == "must_pass"), verdict


@each_lab
def test_an_untouched_answer_is_not_attempted(lab):
    for name, blank in load_answers(lab, dict.fromkeys(exercises_of(lab), BLANK)).items():
        assert repr(labkit.check(name, blank)) == f"{name}: not attempted"
