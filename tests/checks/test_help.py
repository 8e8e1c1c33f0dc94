"""What a student who is stuck gets: named slips, a failing case, hints and solutions."""

import re

import pytest

import labkit
from labkit.checks import hints
from tests.support.answers import EXERCISES, answer, replacing, solution


def verdict_on(exercise, edit):
    verdict = labkit.check(exercise, answer(exercise, edit), seed=1)
    assert not verdict.passed
    return repr(verdict)


def test_a_missing_return_does_not_hide_an_exception():
    said = verdict_on("global_mean", solution(r"\1values.no_such_method()"))
    assert "no_such_method" in said and "has no `return`" in said


def test_a_missing_return_is_named_once():
    said = verdict_on("global_mean", replacing("return ", ""))
    assert said.count("has no `return`") == 1 and 'labkit.hint("global_mean")' in said


def test_using_the_result_of_a_collective_is_named():
    said = verdict_on("global_mean", replacing("dist.all_reduce(totals)", "totals = dist.all_reduce(totals)"))
    assert said.count("It works in place") == 1 and "NoneType" not in said


def test_an_unknown_mistake_shows_each_ranks_whole_numbers():
    said = verdict_on("global_mean", replacing("totals[0] / totals[1]", "totals[0] / totals[1] + 100"))
    calls = re.findall(r"Rank (\d) called global_mean\(values=tensor\(\[[\d, ]+\]\)\)", said)
    assert calls == ["0", "1"] and "yours:" in said and "expected:" in said


@pytest.mark.parametrize("result", ['"text"', "None", "[[1], [2, 3]]", "{}", "torch.zeros(2, 2, 2)", "object()"])
@pytest.mark.parametrize("exercise", ["global_mean", "gather_uneven", "zigzag", "merge_blocks"])
def test_a_result_of_the_wrong_type_raises_no_error_in_the_check(exercise, result):
    said = verdict_on(exercise, solution(rf"\1return {result}"))
    assert not re.search(r"TypeError|AttributeError|ValueError|IndexError|checks\.py", said), said


def test_state_that_is_left_from_an_earlier_call_is_named():
    def remembering(code):
        return "seen = []\n" + code.replace("### BEGIN SOLUTION", "seen.append(values)\n    values = torch.cat(seen)")

    assert "keeps something in the global variable `seen`" in verdict_on("global_mean", remembering)


def test_state_that_does_no_harm_is_allowed():
    def counting(code):
        return "calls = []\n" + code.replace("### BEGIN SOLUTION", "calls.append(1)")

    assert labkit.check("global_mean", answer("global_mean", counting)).passed


def test_hints_come_one_at_a_time_and_then_all_together(monkeypatch):
    monkeypatch.setattr(hints, "_shown", hints.Counter())
    shown = [re.findall(r"Hint (\d) of 3", labkit.hint("ring_all_reduce")) for _ in range(4)]
    assert shown == [["1"], ["2"], ["3"], ["1", "2", "3"]]


def test_a_hint_is_found_by_the_answers_name_and_a_misspelt_name_gets_advice():
    assert hints.exercise_named("Zero1") == hints.exercise_named(answer("zero1")) == "zero1"
    with pytest.raises(labkit.UserError, match="ring_all_reduce"):
        labkit.hint("ring_allreduce")


@pytest.mark.parametrize("exercise", ["global_mean", "pipelined_model", "capstone_script"])
def test_a_solution_has_one_answer_and_its_reason(exercise):
    heading, code, reason = labkit.solution(exercise).split("```")
    assert exercise in heading and "SOLUTION" not in code and len(reason.split()) > 15
    assert not any(f"## `{other}`" in reason for other in EXERCISES)
