"""Wrong answers. The right ones are judged in test_grading.py, by way of the grader."""

import contextlib
import dataclasses
import importlib.util
import os
import re

import pytest

import labkit
from labkit import configs, labs
from labkit.checks import adapter_runs, catalogue, lab03, trial
from labkit.checks.compare import Wrong
from labkit.checks.fine_tunes import _ADAMW, FineTune
from labkit.checks.verdicts import CaseResult, Verdict
from labkit.classroom import build
from tests.labs.mistakes import MISTAKES, STYLES
from tests.support import ROOT

EXERCISES = catalogue.everything()


def answer(exercise, edit=str, **others):
    """Ours, with its cell passed through `edit`, and other exercises' cells through theirs."""
    return build.load_answers(labs.find(EXERCISES[exercise].lab), {exercise: edit, **others})[exercise]


def replacing(old, new):
    def edit(code):
        assert old in code
        return code.replace(old, new)

    return edit


def solution(new):
    """An edit that writes this in the place of each marked solution."""
    return lambda code: re.sub(r"^( *)### BEGIN SOLUTION.*?### END SOLUTION", new, code, flags=re.S | re.M)


BLANK = solution(build.STUDENTS)


def each(values):
    """A test for each exercise, with its lab in the name, so that `-k lab02` picks one lab's."""
    return [pytest.param(*value, id=f"lab{EXERCISES[value[0]].lab}-{value[0]}") for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("exercise", each((name,) for name in EXERCISES))
def test_doing_nothing_earns_nothing(exercise):
    verdict = labkit.check(exercise, answer(exercise, solution(r"\1pass")), seed=1)
    assert verdict.score == 0 and verdict.attempted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "old", "new", "hint"), each((name, *wrong) for name, some in MISTAKES.items() for wrong in some)
)
def test_a_mistake_fails_with_its_hint(exercise, old, new, hint, monkeypatch):
    wrong, verdicts = answer(exercise, replacing(old, new)), []
    for name, arguments in EXERCISES[exercise].cases.items():  # one at a time, to stop at the first that says it
        monkeypatch.setitem(EXERCISES, exercise, dataclasses.replace(EXERCISES[exercise], cases={name: arguments}))
        verdicts.append(labkit.check(exercise, wrong, seed=2))
        if not verdicts[-1].passed and hint in repr(verdicts[-1]):
            return
    pytest.fail(f"no case failed with {hint!r}: {verdicts}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "old", "new"), each((name, *right) for name, some in STYLES.items() for right in some)
)
def test_another_right_answer_gets_full_marks(exercise, old, new):
    verdict = labkit.check(exercise, answer(exercise, replacing(old, new)), seed=3)
    assert verdict.passed, verdict


# Wrong answers that still get full marks. Once a check catches one, its test fails until it is taken off this list.
KNOWN_HOLES = (
    "capstone_script__every_replica_takes_all_rows",
    "pipelined_model__new_group_on_ends_only",
    "shard_model__ignores_mesh",
)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.parent.glob("shared/cases/answers/*/*.py")), ids=lambda path: path.stem)
def test_the_outside_answers_are_judged_rightly(path, request):
    if path.stem in KNOWN_HOLES:
        request.applymarker(pytest.mark.xfail(reason="the check has a hole", raises=AssertionError, strict=True))

    def in_its_cell(ours):
        magic = ours.partition("\n")[0] + "\n" if ours.startswith("%%writefile") else ""
        return magic + path.read_text()

    exercise = path.stem.partition("__")[0]
    verdict = labkit.check(exercise, answer(exercise, in_its_cell), seed=4)
    assert verdict.attempted and verdict.passed == (path.parent.name == "must_pass"), verdict


@pytest.mark.parametrize("lab", labs.everything())
def test_an_untouched_answer_is_not_attempted(lab):
    names = [name for name, exercise in EXERCISES.items() if exercise.lab == lab]
    for name, blank in build.load_answers(labs.find(lab), dict.fromkeys(names, BLANK)).items():
        assert repr(labkit.check(name, blank)) == f"{name}: not attempted"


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


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lab_03s_check_measures_the_step_that_the_lab_shows(checkpointing):
    cells = build.solved(labs.find("03")).cells
    names = {"TIER": "cpu"}
    for cell in (c for c in cells if "setup" in c.metadata.get("tags", ()) or c.source.startswith("def watch_step")):
        exec(cell.source, names)
    sizes = (200, 90, 16, 48, 3, checkpointing)
    assert names["watch_step"](*sizes).peak == lab03._measured_peak(*sizes)


def test_a_misspelt_answer_is_named():
    verdict = labkit.check("pass_right", answer("pass_right", lambda code: f"{BLANK(code)}\ndef pass_rigth(x): pass"))
    assert verdict.attempted and "You wrote pass_rigth" in verdict.cases[0].hint


def test_a_script_is_read_as_it_was_saved_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "train_ddp.py").write_bytes(b"\xef\xbb\xbf# YOUR CODE HERE\r\nraise NotImplementedError\r\n")
    assert not labkit.check("ddp_script", tmp_path / "train_ddp.py").attempted
    with pytest.raises(labkit.UserError, match=r"nothing\.py"):
        labkit.check("ddp_script", str(tmp_path / "nothing.py"))


def test_the_checks_variables_for_fsdp2_are_the_launchers(tmp_path):
    from accelerate.commands import launch

    config = configs.write(tmp_path, processes=2, device="cpu")["fsdp2"]
    words = ["--config_file", str(config), "--fsdp_state_dict_type", "FULL_STATE_DICT", "train.py"]
    arguments, _, _ = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))
    variables = launch.prepare_multi_gpu_env(arguments)
    assert {name: variables[name] for name in adapter_runs.FSDP2} == adapter_runs.FSDP2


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
            "aligned_layout",
            "from labkit.finetune.training.experts import dispatch; dispatch.layout([[1]], 2)",
            "labkit.finetune.parallel.",
        ),
        (
            "save_whole",
            "from labkit.finetune.parallel.sharding import gather_state_dict as g; g(_[0], trainable_only=False)",
            "labkit.finetune.parallel.",
        ),
        ("permute", "from labkit.checks import lab08; lab08._pairs(_[1])", "labkit.checks.lab08."),
        (
            "permute",
            "from labkit.finetune.training.experts import mesh; mesh.build('cpu', 1)",
            "labkit.finetune.parallel.",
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


@pytest.mark.parametrize(
    ("in_bf16", "step", "factor", "passes"), [(True, 3, 1.08, True), (True, 0, 1.03, False), (False, 3, 1.03, False)]
)
def test_a_gradients_size_is_judged_only_where_rounding_cannot_explain_it(in_bf16, step, factor, passes, tmp_path):
    task = FineTune(tmp_path, 8)
    batches = [[[number, number + 4]] for number in range(4)]
    weights, norms = task.replay(batches, 1000)
    norms[step] *= factor
    seen = {"training": True, "learning_rate": task.learning_rate, "optimizer": _ADAMW, "earlier_updates": 0}
    seen["trained_values"] = task.model.num_parameters()
    steps = [
        seen | {"rows": task.input_ids[batch[0]].tolist(), "gradient_squares": norm**2}
        for batch, norm in zip(batches, norms, strict=True)
    ]
    with contextlib.nullcontext() if passes else pytest.raises(Wrong, match=f"In step {step}.*1.03x"):
        task.require_one_process([steps], weights, in_bf16=in_bf16)
