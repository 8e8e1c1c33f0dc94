"""Checkpoints that are damaged, pruned, or saved because the machine is taken away."""

import json
import os
import shutil

import pytest

from labkit import noise, read_report
from tests.support import ROOT, command
from tests.support.launching import alone, contents, merged_gap, same_curve, shared_run, train, words

pytestmark = pytest.mark.slow
EXPERTS = {"module": "labkit.expert_sft"}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def unfinish(run):
    shutil.rmtree(run / "final")
    (run / "report.json").unlink()


@pytest.mark.parametrize(
    ("strategy", "settings", "file", "spoil"),
    [
        ("single", {}, "optimizer.pt", os.remove),
        ("single", {}, "model.safetensors", flip_a_bit),
        ("single", {}, "labkit.json", cut_short),
        ("single", {}, "labkit.json", os.remove),
        ("ddp", EXPERTS, "history.json", cut_short),
    ],
)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(strategy, settings, file, spoil, tmp_path):
    out, options = tmp_path / "out", ("--save-steps", 2)
    if strategy == "single":
        shutil.copytree(shared_run(*options), out)
    else:
        train(tmp_path, strategy, *options, **settings)
    unbroken = read_report(out)
    unfinish(out)
    shutil.rmtree(out / "checkpoint-6")
    spoil(out / "checkpoint-4" / file)
    damaged = contents(out / "checkpoint-4")

    done = command(*words(tmp_path, strategy, *options, "--resume", "--keep-checkpoints", 1, **settings), cwd=tmp_path)
    assert "checkpoint-4" in done.stderr and file in done.stderr
    same_curve(read_report(out), unbroken)
    assert read_report(out)["resumed_from"].endswith("checkpoint-2")
    assert [contents(path) for path in out.glob("*-checkpoint-4")] == [damaged]


def test_with_no_whole_checkpoint_nothing_starts_and_a_whole_model_still_merges(tmp_path, cli):
    out = tmp_path / "out"
    report = train(tmp_path, "single", "--save-steps", 6)
    unfinish(out)
    (out / "checkpoint-6/optimizer.pt").unlink()
    before = contents(out)
    for resume in ([], ["out/checkpoint-6"]):
        done = command(*words(tmp_path, "single", "--resume", *resume), cwd=tmp_path, ok=False)
        assert done.returncode and "optimizer.pt is missing" in done.stderr and contents(out) == before
    assert merged_gap(out / "checkpoint-6", report) < 1e-5
    flip_a_bit(out / "checkpoint-6/model.safetensors")
    assert "has changed since it was saved" in cli("merge", out / "checkpoint-6", "--out", tmp_path / "m")[2]


def test_the_best_checkpoint_is_kept(tmp_path):
    """It learns two answers by heart, and so gets worse at a third."""
    for name, answers in (("a", ["Oslo 1", "Oslo 2"]), ("b", ["Oslo xyz"])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"prompt": a, "completion": a}) for a in answers))
    options = ("--dataset", "a.jsonl", "--eval-dataset", "b.jsonl", "--learning-rate", 0.02)
    report = train(tmp_path, "single", *options, "--max-steps", 20, "--save-steps", 2, "--keep-checkpoints", 1)
    best = min(report["eval_losses"], key=lambda entry: entry["loss"])["step"]
    assert best < 18 and {path.name for path in tmp_path.glob("out/checkpoint-*")} == {
        f"checkpoint-{best}",
        "checkpoint-20",
    }


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(
    ("strategy", "old", "new"),
    [("fsdp2", "SHARDED_STATE_DICT", "FULL_STATE_DICT"), ("zero3", 'on_model_save": true', 'on_model_save": false')],
)
def test_a_checkpoint_of_an_edited_config_merges(strategy, old, new, method, tmp_path):
    argv = words(tmp_path, strategy, "--variant", method, "--save-steps", 6)
    path = argv[3].with_suffix(".json") if strategy == "zero3" else argv[3]
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    command(*argv, cwd=tmp_path)
    assert merged_gap(tmp_path / "out/checkpoint-6", read_report(tmp_path / "out")) < 1e-5


@pytest.mark.parametrize(
    ("strategy", "options", "settings", "variables"),
    [
        ("zero3", (), {}, {}),
        ("tp", (), {"tp_size": 2}, {}),
        ("ddp", ("--ep-size", 2), {}, {"TRAINER": "labkit.expert_sft"}),
        (
            "fsdp2",
            ("--variant", "lora"),
            {"cold": True},
            {"SIGNAL_TO": "launcher", "DAWDLE": "31"},
        ),  # torchrun's own limit is 30
        ("ddp", (), {"cold": True, "ranks": 1}, {"SIGNAL_TO": "launcher", "DAWDLE": "6"}),  # and accelerate's, 5
    ],
)
def test_sigterm_saves_the_step_and_the_run_resumes_on_its_curve(strategy, options, settings, variables, tmp_path):
    options = (*options, "--max-examples", 68, "--eval-fraction", 0.25, "--eval-steps", 3)
    argv = words(tmp_path, strategy, *options, module="terminated_sft", **settings)
    done = command(*argv, cwd=tmp_path, env={"PYTHONPATH": str(ROOT / "tests/support"), **variables}, ok=False)
    assert done.returncode == (143 if settings.get("cold") else 1), done.stderr
    assert "after step 3 of 6" in done.stderr and "Traceback" not in noise.without_known_lines(done.stderr)
    assert [path.name for path in tmp_path.glob("out/*") if path.name not in ("base", ".lock")] == ["checkpoint-3"]

    module = variables.get("TRAINER", "labkit.sft")
    report = train(tmp_path, strategy, *options, "--resume", module=module, **settings | {"cold": False})
    assert report["resumed_from"].endswith("checkpoint-3")
    same_curve(report, alone(*(word for word in options if word not in ("--ep-size", 2)), module=module))
