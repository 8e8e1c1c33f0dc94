"""A whole fine-tune: validation, settings, logs, the ways that it fails, and the use of its result."""

import io
import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import labkit
from labkit import processes, sft
from labkit.finetune.data import encoding
from labkit.finetune.models import tiny
from labkit.finetune.training import checkpoints
from tests.support import ROOT, command, eventually, gone
from tests.support.launching import merged_gap, same_curve, start, train, words

pytestmark = pytest.mark.slow
EXPERTS = {"module": "labkit.expert_sft"}


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_both_loops_give_the_loss_of_each_token_once_and_obey_the_same_settings(tmp_path):
    chats = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "xy" * n}] for n in (1, 30, 4)]
    options = ["--model", "tiny-moe", "--eval-dataset", write_rows(tmp_path / "v.jsonl", chats), "--eval-steps", 4]
    options += ["--weight-decay", 0.5, "--lr-scheduler-type", "cosine", "--max-grad-norm", 0.5, "--adam-beta2", 0.9]
    report = train(
        tmp_path, "ddp", *options, "--ep-size", 2, "--save-steps", 6, ranks=4, **EXPERTS
    )  # a rank has no row
    same_curve(report, train(tmp_path, "single", *options, out="alone"))
    assert report["learning_rates"][2] == pytest.approx(3e-3 * 0.75) and report["eval_data"]["rows"] == 3

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out/final")
    losses = []
    for row in encoding.rows_of(chats, tiny.tokenizer()):
        labels = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100].tolist()
    assert report["eval_losses"][-1] == {"step": 6, "loss": pytest.approx(sum(losses) / len(losses), abs=1e-5)}
    assert merged_gap(tmp_path / "out/checkpoint-6", report) < 1e-5


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run from a YAML file, which learns four rows by heart; and what it printed."""
    folder = tmp_path_factory.mktemp("finished")
    rows = [{"question": f"to {city}", "answer": city, "source": "x"} for city in ("Oslo", "Lima", "Rome", "Paris")]
    write_rows(folder / "a.jsonl", [*rows, {"question": "", "answer": "a"}])
    lines = [
        "dataset: a.jsonl",
        "eval_dataset: a.jsonl",
        "skip_bad_rows: true",
        "epochs: 30",
        "batch: 3",
        "variant: lora",
    ]
    lines += [
        "lora_dropout: 0.05",
        "modules_to_save: [lm_head]",
        "learning_rate: 1e-2",
        "report_to: tensorboard",
        "chat_template: plain",
    ]
    (folder / "run.yaml").write_text("\n".join([*lines, "output_dir: out", "eval_steps: 25"]))
    python = words(folder, "single")[0]
    return folder, command(python, "-m", "labkit.sft", "--config", "run.yaml", cwd=folder).stdout


def test_a_run_says_what_it_goes_without(finished):
    folder, printed = finished
    for phrase in (
        "Skipped 1 bad row",
        "line 5",
        "Not used: source in 4 rows",
        "built-in chat template",
        "also in the training set",
        "Training data: 4 rows of a.jsonl",
    ):
        assert phrase in printed
    report = labkit.read_report(folder / "out")
    assert len(report["losses"]) == 60 and (report["data"]["skipped"], report["data"]["unused"]) == (1, {"source": 4})
    assert json.loads((folder / "out/final/adapter_config.json").read_text())["lora_dropout"] == 0.05
    assert not list((folder / "out").glob(".tokens*"))


def test_tensorboard_gets_both_curves(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(finished[0] / "out/tensorboard")).Reload()
    report = labkit.read_report(finished[0] / "out")
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(report["losses"])
    assert [event.step for event in events.Scalars("eval/loss")] == [25, 50, 60]
    assert events.Scalars("eval/loss")[-1].value == pytest.approx(report["eval_losses"][-1]["loss"])


def test_chat_and_merge(finished, tmp_path, cli, monkeypatch):
    run = finished[0] / "out"
    assert cli("merge", run, "--out", tmp_path / "m")[0] == 0
    for model in (run, tmp_path / "m"):
        monkeypatch.setattr("sys.stdin", io.StringIO("to Lima\r\n\n/new\nto Rome\n/quit\nto Oslo\n"))
        assert cli("chat", model)[:2] == (0, "Lima\nRome\n")
    assert "had not stopped" in cli("chat", run, "--prompt", "to Lima", "--max-new-tokens", 1)[2]
    assert "never overwritten" in cli("merge", run, "--out", tmp_path / "m")[2]
    assert "holds no run" in cli("merge", tmp_path, "--out", tmp_path / "n")[2]
    assert "--base" in cli("merge", run, "--base", tmp_path, "--out", tmp_path / "n")[2]
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ([], 0, "has finished already"),
        (["--max-steps", "90"], 2, "labkit merge"),
        (["--epochs", "40"], 2, "after 60 steps"),
        (["--lora-rank", "4"], 2, "lora_rank 16"),
        (["--dataset", "builtin"], 2, "other data"),
    ],
)
def test_a_finished_run_does_not_seem_to_go_on(options, status, message, finished, monkeypatch, capsys):
    monkeypatch.chdir(finished[0])
    assert sft.main(["--config", "run.yaml", "--resume", *options]) == status
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("strategy", "options", "settings"),
    [("fsdp2", [], {}), ("zero2", [], {}), ("ddp", ["--ep-size", 2], EXPERTS)],
)
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(strategy, options, settings, tmp_path, cli):
    options = [*options, "--learning-rate", 1e12, "--warmup-steps", 2, "--save-steps", 1, "--keep-checkpoints", 1]
    done = command(*words(tmp_path, strategy, *options, **settings), cwd=tmp_path, ok=False)
    assert done.returncode != 0 and "diverged" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out/final").exists() and not (tmp_path / "out/report.json").exists()
    good = re.search(r"last good checkpoint is (\S+)\.", done.stderr)[1]
    assert good.endswith("checkpoint-1")  # the first step's rate is 0, and the second ruins the weights
    assert cli("merge", good, "--out", tmp_path / "m")[0] == 0
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "m/model.safetensors").values())


def test_weights_that_the_last_step_ruins_are_not_saved(tmp_path):
    done = command(*words(tmp_path, "single", "--learning-rate", 1e12, "--max-steps", 1), cwd=tmp_path, ok=False)
    assert "diverged" in done.stderr and not (tmp_path / "out/final").exists()


@pytest.mark.parametrize(("strategy", "settings"), [("single", {}), ("fsdp2", {}), ("ddp", EXPERTS)])
def test_a_disk_that_fills_is_one_sentence_and_the_run_resumes(strategy, settings, tmp_path):
    argv = words(tmp_path, strategy, "--save-steps", 2, "--resume", module="filling_disk")
    env = {"PYTHONPATH": str(ROOT / "tests/support"), "TRAINER": settings.get("module", "labkit.sft")}
    done = command(*argv, cwd=tmp_path, ok=False, env=env)
    assert done.returncode != 0 and "disk is full" in done.stderr and "Traceback" not in done.stderr
    assert checkpoints.sealed(tmp_path / "out") == [tmp_path / "out/checkpoint-2"]
    if strategy == "single":
        assert train(tmp_path, strategy, "--resume")["resumed_from"].endswith("checkpoint-2")
        assert not (tmp_path / "out/checkpoint-4").exists()


@pytest.mark.parametrize("moment", ["as Python starts", "while reading"])
def test_ranks_end_with_a_killed_launcher(moment, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 2_000_000)
    with (tmp_path / "log").open("w") as log:
        launcher = start(words(tmp_path, "ddp", "--dataset", "a.jsonl", cold=True), cwd=tmp_path, stderr=log)
    try:
        ranks = eventually(lambda: len(found := processes.descendants(launcher.pid)) == 2 and found)
        if moment == "while reading":
            eventually(lambda: "Reading" in (tmp_path / "log").read_text())
    finally:
        launcher.kill()
        launcher.wait()
    try:
        eventually(lambda: all(gone(rank.pid) for rank in ranks))
    finally:
        processes.kill(ranks)
    assert not (tmp_path / "out").exists()  # which is made once the data has been read
