"""Wrong answers. The right ones are judged in test_grading.py, by way of the grader."""

import importlib.util
import os
import re

import pytest
from mistakes import MISTAKES

import labkit
from labkit.checks import catalogue, trial
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.course import build, labs

EXERCISES = catalogue.everything()


def answer(exercise, edit=str):
    return build.load_answers(labs.sources()[EXERCISES[exercise].lab], edit)[exercise]


def each(values):
    """A test for each exercise, with its lab in the name, so that `-k lab02` picks one lab's."""
    return [pytest.param(*value, id=f"lab{EXERCISES[value[0]].lab}-{value[0]}") for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("exercise", each((name,) for name in EXERCISES))
def test_doing_nothing_earns_nothing(exercise):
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


@pytest.mark.parametrize(
    ("exercise", "shortcut", "named"),
    [
        ("zero_bytes", "labkit.plan('7.5B')", "labkit.planner."),
        ("expert_adapter", "from labkit.planner.adapters import expert_rank; expert_rank(8, 2)", "labkit.planner."),
        (
            "aligned_layout",
            "from labkit.parallel import expert_parallel as e; e.group_by_expert([[1]], 2)",
            "labkit.parallel.",
        ),
        (
            "aligned_layout",
            "from labkit.training.experts import dispatch; dispatch.layout([[1]], 2)",
            "labkit.parallel.",
        ),
        ("permute", "from labkit.training.experts import mesh; mesh.build('cpu', 1)", "labkit.parallel."),
        (
            "make_groups",
            "import torch; torch.distributed.init_device_mesh('cpu', (1,))",
            "torch.distributed.device_mesh.",
        ),
    ],
)
def test_borrowing_from_a_library_is_caught_by_any_path(exercise, shortcut, named):
    verdict = labkit.check(exercise, lambda *_: exec(shortcut, {"labkit": labkit}) or [])
    assert verdict.score == 0 and f"Your answer calls {named}" in verdict.cases[0].hint, verdict


def test_a_forbidden_module_that_has_moved_is_noticed():
    named = {name for exercise in EXERCISES.values() for name in exercise.forbidden}
    assert [name for name in named if importlib.util.find_spec(name) is None] == []
    for moved in ("labkit.nowhere", "labkit.training.experts", "labkit.training.tiny", "torch.distributed.nowhere"):
        with pytest.raises(ValueError, match="has it moved"):
            catalogue.exercise({}, forbidden=(moved,))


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
    labkit.spawn(
        lambda rank, world_size, model: None, labkit.tiny_model("tiny-moe"), world_size=1
    )  # loads transformers there
    verdict = labkit.check("run_experts", answer("run_experts"))
    assert verdict.passed, verdict
