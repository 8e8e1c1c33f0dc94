"""The launch that the planner prints is the job that it has priced."""

import html
import json
import math
import re
import shlex

import pytest

import labkit
from labkit.cli import run_file, training
from labkit.planner import commands
from labkit.widgets import MemoryPlanner
from tests.support import BIN, command, warm_server

JOB = ("Qwen3-8B", "--gpu", "H100", "--strategy", "fsdp2")


def launch_of(text):
    (line,) = [line for line in text.splitlines() if line.startswith(("accelerate launch", "sbatch"))]
    return shlex.split(line)


def trainer_options(words):
    return run_file.parse(training.TrlConfig, words[words.index("--model") :])


@pytest.mark.slow
def test_it_trains_on_the_rows_that_were_priced_and_resumes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my $rows.csv").write_bytes(("ask,say\n" + "".join(f"é{n},{n}\n" for n in range(16))).encode("cp1252"))
    reading = ("--encoding", "cp1252", "--prompt-column", "ask", "--completion-column", "say")
    job = ("--gpu", "H100", "--gpus", 2, "--strategy", "ddp", "--batch", 4, "--dataset", "my $rows.csv", "--epochs", 3)
    plan = json.loads(cli("plan", "tiny", *job, *reading, "--json")[1])
    assert json.loads(cli(*shlex.split(plan["command"])[1:], "--json")[1])["launch"] == plan["launch"]

    labkit.configs.write("configs", processes=2, device="cpu")
    words = launch_of(plan["launch"])
    run = [warm_server()[0] / "accelerate", *words[1:]]
    assert "Training data: 16 rows of my $rows.csv" in command(*run, cwd=tmp_path).stdout
    assert len(labkit.read_report(trainer_options(words).output_dir)["losses"]) == 3 * 16 // 8
    assert "finished already" in command(*run, cwd=tmp_path).stdout


def test_with_no_data_it_has_a_placeholder_that_cannot_run(cli):
    options = trainer_options(launch_of(cli("plan", *JOB, "--gpus", 8, "--tokens", "1B", "--seq-len", 1000)[1]))
    assert options.max_steps == 10**9 // (8 * 1000) and options.resume is not None
    assert cli("data", options.dataset)[0] == 2


def test_a_model_that_is_only_a_config_gets_a_command_that_runs_and_a_launch(cli):
    config = labkit.planner.config_of("Qwen3-8B") | {"num_hidden_layers": 7, "_name_or_path": "it's $(not) this"}
    plan = labkit.plan(config, gpu="H100", gpus=8, strategy="fsdp2")
    printed = json.loads(command("bash", "-c", f"{BIN}/{plan.command} --json").stdout)
    assert printed["needed_bytes"] == plan.needed_bytes and printed["launch"] == commands.for_shell(plan)
    options = trainer_options(launch_of(printed["launch"]))
    assert options.model == "YOUR_MODEL" and "in the place of YOUR_MODEL" in printed["launch"]
    assert cli("data", "builtin", "--model", options.model)[0] == 2
    other = labkit.plan(config | {"num_hidden_layers": 8}, gpu="H100", gpus=8, strategy="fsdp2")
    assert trainer_options(launch_of(commands.for_shell(other))).output_dir != options.output_dir


def test_another_job_gets_another_folder(cli):
    jobs = [("--tokens", "1B"), ("--tokens", "2B"), ("--tokens", "1B", "--batch", 2), ("--tokens", "1B")]
    folders = [trainer_options(launch_of(cli("plan", *JOB, "--gpus", 8, *job)[1])).output_dir for job in jobs]
    assert len(set(folders)) == 3 and folders[0] == folders[3]


@pytest.mark.parametrize("tokens", ["10M", "1B", "100B"])
def test_slurm_gets_more_time_than_the_estimate(tokens):
    plan = labkit.plan("Qwen3-8B", gpu="H100", gpus=16, strategy="fsdp2", tokens=tokens)
    hours = int(re.fullmatch(r"--time=(\d+):00:00", launch_of(commands.for_shell(plan))[1])[1])
    assert plan.speed.range_of(plan.hours)[1] < hours <= math.ceil(3 * plan.hours) + 1


def test_a_plan_that_does_not_fit_offers_none(cli):
    out = cli("plan", *JOB, "--gpus", 1)[1]
    assert "No launch command: this plan does not fit" in out and "accelerate launch" not in out


def test_the_widget_shows_the_same():
    def text_of(gpus):
        widget = MemoryPlanner("Qwen3-8B", gpu="H100", gpus=gpus, strategy="fsdp2", tokens="1B")
        return widget.plan, html.unescape(re.sub("<[^>]+>", "", widget.picture.value))

    plan, text = text_of(8)
    assert shlex.join(launch_of(commands.for_shell(plan))) in text and "YOUR_DATA" in text
    assert "accelerate launch" not in text_of(1)[1]


def test_fit_says_that_its_rows_differ_in_the_tokens_of_a_step(cli):
    out = " ".join(cli("plan", "Qwen3-8B", "--gpu", "H100", "--tokens", "1B", "--fit", "--rank-by", "time")[1].split())
    assert "tokens a step" in out and "a row with more GPUs has more tokens in a step" in out
