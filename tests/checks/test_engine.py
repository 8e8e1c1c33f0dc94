"""The check engine, with exercises of the course as samples."""

import importlib.util
import os

import pytest

import labkit
from labkit.checks import catalogue, judging
from labkit.checks.verdicts import CaseResult, Verdict
from tests.support.answers import BLANK, EXERCISES, answer, replacing, solution


@pytest.mark.parametrize(
    ("exercise", "written"),
    [
        ("ring_bytes_sent", r"\1sent = nbytes\n\1raise NotImplementedError"),
        ("ring_bytes_sent", r"\1raise NotImplementedError\n\1return nbytes"),
        ("ring_reduce_scatter", r"\1chunks.reverse()\n\1raise NotImplementedError"),
    ],
)
def test_a_leftover_placeholder_is_named(exercise, written):
    verdict = labkit.check(exercise, answer(exercise, solution(written)))
    assert verdict.attempted and "is still there" in verdict.cases[0].hint, verdict


@pytest.mark.parametrize(
    ("exercise", "others", "hint"),
    [
        ("ring_all_reduce", {"pass_right": BLANK}, "uses pass_right, which you have not written yet"),
        ("ring_reduce_scatter", {"pass_right": replacing("return buffer", "return x")}, "uses pass_right, which fails"),
        ("zero2", {"zero1": BLANK}, "uses Zero1, which you have not written yet"),
    ],
)
def test_the_fault_of_an_earlier_answer_is_laid_at_its_door(exercise, others, hint):
    verdict = labkit.check(exercise, answer(exercise, **others))
    assert verdict.attempted and all(hint in case.hint for case in verdict.cases), verdict


def test_a_misspelt_answer_is_named():
    verdict = labkit.check("pass_right", answer("pass_right", lambda code: f"{BLANK(code)}\ndef pass_rigth(x): pass"))
    assert verdict.attempted and "You wrote pass_rigth" in verdict.cases[0].hint


def test_a_script_is_read_as_it_was_saved_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "train_ddp.py").write_bytes(b"\xef\xbb\xbf# YOUR CODE HERE\r\nraise NotImplementedError\r\n")
    assert not labkit.check("ddp_script", tmp_path / "train_ddp.py").attempted
    with pytest.raises(labkit.UserError, match=r"nothing\.py"):
        labkit.check("ddp_script", str(tmp_path / "nothing.py"))


@pytest.mark.parametrize(
    ("exercise", "shortcut", "named"),
    [
        ("zero_bytes", "labkit.plan('7.5B')", "labkit.finetune.jobs.plan"),
        ("expert_adapter", "from labkit.planner.adapters import expert_rank; expert_rank(8, 2)", "labkit.planner."),
        (
            "aligned_layout",
            "from labkit.finetune.parallel import expert_parallel as e; e.group_by_expert([[1]], 2)",
            "labkit.finetune.parallel.",
        ),
        (
            "save_whole",
            "from labkit.finetune.parallel.sharding import gather_state_dict as g; g(_[0], trainable_only=False)",
            "labkit.finetune.parallel.",
        ),
        (
            "permute",
            "import sys; sys.modules['labkit.labs.08_expert_parallel.checks']._pairs(_[1])",
            "labkit.labs.08_expert_parallel.checks.",
        ),
        (
            "make_groups",
            "import torch; torch.distributed.init_device_mesh('cpu', (1,))",
            "torch.distributed.device_mesh.",
        ),
    ],
)
def test_borrowing_from_a_library_is_caught_by_any_path(exercise, shortcut, named):
    verdict = labkit.check(
        exercise, lambda *_: exec(compile(shortcut, "answer.py", "exec"), {"labkit": labkit, "_": _}) or []
    )
    assert verdict.score == 0 and f"Your answer calls {named}" in verdict.cases[0].hint, verdict


def test_a_forbidden_module_that_has_moved_is_noticed():
    named = {name for exercise in EXERCISES.values() for name in exercise.forbidden}
    assert [name for name in named if importlib.util.find_spec(name) is None] == []
    for moved in (
        "labkit.nowhere",
        "labkit.finetune.training.experts",
        "labkit.finetune.training.tiny",
        "torch.distributed.nowhere",
    ):
        with pytest.raises(ValueError, match="has it moved"):
            catalogue.exercise({}, forbidden=(moved,))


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

    monkeypatch.setattr(judging, "SECONDS", 0.3)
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
