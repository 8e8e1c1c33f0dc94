import os
import re

import pytest
from mistakes import MISTAKES

import labkit
from labkit.checks import catalogue, trial
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.course import build, labs
from labkit.training import tiny

EXERCISES = catalogue.everything()


def answer(exercise, edit=str):
    return build.load_answers(labs.sources()[EXERCISES[exercise].lab], edit)[exercise]


def each(values):
    """A test for each exercise, with its lab in the name, so that `-k lab02` picks one lab's."""
    return [pytest.param(*value, id=f"lab{EXERCISES[value[0]].lab}-{value[0]}") for value in values]


@pytest.mark.parametrize("exercise", each((name,) for name in EXERCISES))
def test_the_answer_passes_and_doing_nothing_earns_nothing(exercise):
    verdict = labkit.check(exercise, answer(exercise), seed=1)
    assert verdict.passed, verdict
    empty = answer(exercise, lambda code: re.sub(r"### BEGIN SOLUTION.*?### END SOLUTION", "pass", code, flags=re.S))
    assert labkit.check(exercise, empty, seed=1).score == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "old", "new", "hint"), each((name, *wrong) for name, some in MISTAKES.items() for wrong in some)
)
def test_a_mistake_fails_with_its_hint(exercise, old, new, hint):
    def edit(code):
        assert old in code
        return code.replace(old, new)

    verdict = labkit.check(exercise, answer(exercise, edit), seed=2)
    assert not verdict.passed and hint in repr(verdict), verdict


def test_every_exercise_has_two_mistakes():
    assert [name for name in EXERCISES if len(MISTAKES.get(name, ())) < 2] == []


def test_a_placeholder_is_not_attempted(capsys):
    def placeholder(values):
        raise NotImplementedError

    assert repr(labkit.check("global_mean", placeholder)) == "global_mean: not attempted"
    assert not labkit.passed("global_mean")
    assert "Come back" in capsys.readouterr().out


def test_an_endless_loop_is_stopped_and_its_prints_are_shown(monkeypatch):
    def spin(*_):
        print("here")
        while True:
            pass

    monkeypatch.setattr(trial, "SECONDS", 0.3)
    text = repr(labkit.check("ring_bytes_sent", spin))
    assert "never ends" in text and "Not tried" in text and "[rank 0] here" in text


def test_a_result_cannot_run_code_in_the_judge(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert labkit.check("ring_bytes_sent", lambda *_: Trap()).score == 0
    assert not (tmp_path / "ran").exists()


def test_the_seed_fixes_the_inputs():
    first, again, other = (repr(labkit.check("steps_per_epoch", lambda *_: 0, seed=seed)) for seed in (5, 5, 6))
    assert first == again != other


def test_hints_stay_text_in_html():
    assert "<script>" not in Verdict("x", [CaseResult("a", False, "<script>", "<script>")]).to_html()


def test_a_misspelt_exercise_is_named():
    with pytest.raises(labkit.UserError, match="did you mean global_mean"):
        labkit.check("globl_mean", print)


def test_a_library_that_is_merely_loaded_is_not_taken_for_a_shortcut():
    labkit.spawn(lambda rank, world_size, model: None, tiny.model("tiny-moe"), world_size=1)  # loads transformers there
    verdict = labkit.check("run_experts", answer("run_experts"))
    assert verdict.passed, verdict
