"""Machines that CI lacks, simulated: tests/support/machines/ changes torch's answers, and the real libraries act on them."""

import json
import os
import re
import sys

import pytest

from labkit import labs, read_report
from labkit.classroom import build
from labkit.finetune.models import tiny
from labkit.verify import gpu_stack
from tests.support import BIN, ROOT, command
from tests.support.launching import alone, same_curve, words

pytestmark = pytest.mark.slow
FOLDER = ROOT / "tests/support/machines"


@pytest.fixture(autouse=True)
def no_choices_made(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "USE_HUB_KERNELS", "LABKIT_HIDDEN_CARDS", "DS_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)


def on(machine):
    path = f"{FOLDER}:{BIN}:{os.environ['PATH']}"
    return {"SIMULATED_MACHINE": machine, "PYTHONPATH": str(FOLDER), "PATH": path, "HF_HUB_OFFLINE": "1"}


def result_on(machine, code, folder):
    """The value that the code gives to `result`."""
    script = f"{code}\nimport json\nprint(json.dumps(result))"
    return json.loads(command(sys.executable, "-c", script, cwd=folder, env=on(machine)).stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("machine", "cards", "problem"),
    [("no-card", 0, None), ("old-driver", 0, "driver 535.183.01 is too old"), ("v100", 1, "only from SM 7.5")],
)
def test_the_doctor(machine, cards, problem):
    done = command("labkit", "doctor", "--json", env=on(machine), ok=False)
    report = json.loads(done.stdout)
    assert len(report["hardware"]["gpus"]) == cards and report["two_ranks"]["ok"]
    assert [problem in found for found in report["problems"]] == ([True] if problem else [])
    assert done.returncode == (1 if problem else 0)


def test_the_doctor_names_what_triton_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr("labkit.machine.card_count", lambda: 1)
    monkeypatch.setattr("labkit.machine.capability", lambda: (9, 0))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    no_compiler, no_headers = gpu_stack.problems()
    assert "C compiler" in no_compiler and "Python.h" in no_headers


def test_under_an_old_driver_all_runs_on_the_cpu(tmp_path):
    code = """
from labkit import configs
from labkit import measure
summary = measure.measure(2, modes=["ddp"], width=16, layers=2)
result = [summary["ok"], "CPU" in configs.write("c", processes=1)["ddp"].read_text()]
"""
    assert result_on("old-driver", code, tmp_path) == [True, True]


def test_the_cpu_tier_and_gloo_ranks_see_no_card(tmp_path):
    code = """
import os, subprocess, torch, labkit
from transformers import Qwen3ForCausalLM  # which asks CUDA about its cards

def step(rank, world_size):
    model = Qwen3ForCausalLM(labkit.tiny_model("tiny").config)
    model(torch.zeros(1, 4, dtype=torch.long)).logits.sum().backward()
    torch.optim.Adam(model.parameters()).step()
    return [torch.cuda.is_available(), torch.cuda.simulated_starts]

result = {"before": torch.cuda.device_count(), "ranks": labkit.spawn(step, timeout=300)}
labkit.start("cpu")
result["at cpu"] = [torch.cuda.device_count(), subprocess.check_output("echo [$CUDA_VISIBLE_DEVICES]", shell=True, text=True)]
result["described"] = labkit.machine.describe().count("RTX 4090")
result["at gpu"] = labkit.start("gpu").gpus
"""
    assert result_on("two-cards", code, tmp_path) == {
        "before": 2,
        "ranks": [[False, []], [False, []]],
        "at cpu": [0, "[]\n"],
        "described": 2,
        "at gpu": 2,
    }


# Runs labkit.sft until it would put the model on a card, and tells what the real SFTConfig has made of the machine.
UP_TO_THE_CARD = """
import os
from unittest import mock
from labkit.cli import training
from labkit.finetune.training import trl_loop

class Reached(Exception):
    pass

def load_model(loop, run, source):
    with mock.patch("transformers.AutoModelForCausalLM.from_pretrained", side_effect=Reached) as load:
        try:
            trl_loop.trl_model.load(source, loop.config, loop.settings.device)
        except Reached:
            pass
    asked, settings = load.call_args.kwargs, loop.settings
    raise Reached([settings.n_gpu, settings.mixed_precision, asked["dtype"], str(asked["device_map"][""]), asked["use_kernels"]])

def attempt(*flags):
    try:
        with mock.patch.object(trl_loop.TrlLoop, "load_model", load_model):
            return training.sft(["--variant", "lora", *flags])
    except Reached as reached:
        return reached.args[0]
"""


def test_a_t4_trains_in_fp16_and_refuses_bf16(tmp_path):
    code = """
from labkit import configs
from labkit import kernel_support
choice = kernel_support.choose("auto", None, *kernel_support.this_machine())
result = [attempt("--precision", "mixed"), attempt(), [choice.experts, choice.precision]]
result.append("mixed_precision: fp16" in configs.write("c", processes=1)["ddp"].read_text())
"""
    assert result_on("t4", UP_TO_THE_CARD + code, tmp_path) == [
        2,
        [1, "fp16", "float16", "cuda:0", False],
        ["loop", "fp32"],
        True,
    ]


def test_one_process_takes_one_of_two_cards_and_kernels_only_if_asked(tmp_path):
    code = 'result = [attempt(), attempt("--hub-kernels")[-1]]'
    assert result_on("two-cards", UP_TO_THE_CARD + code, tmp_path) == [[1, "bf16", "bfloat16", "cuda:0", False], True]


def test_lab_11_makes_its_trainer_in_a_kernel_that_sees_two_cards(tmp_path):
    cells = [cell.source for cell in build.solved(labs.find("11")).cells]
    (settings,) = re.findall(r"^config = trl.SFTConfig\(.*?^\)", "\n".join(cells), re.M | re.S)
    code = f"import labkit, trl\nlab = labkit.start('gpu')\n{settings}\nresult = [lab.gpus, config.n_gpu > 1]"
    assert result_on("two-cards", code, tmp_path) == [2, False]  # TRL refuses more than one


def test_no_kernel_is_fetched_unless_asked(tmp_path, monkeypatch):
    from labkit.finetune.models import loading

    tiny.save("tiny", tmp_path / "model")
    fetched = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **_: fetched.append(args))
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    assert loading.load_base(str(tmp_path / "model")).use_kernels or fetched
    monkeypatch.delenv("USE_HUB_KERNELS")
    fetched.clear()
    assert not loading.load_base(str(tmp_path / "model")).train().use_kernels and not fetched


def test_a_mac_shards_on_its_cpu(tmp_path):
    argv = words(tmp_path, "fsdp2", cold=True)
    command(*argv, cwd=tmp_path, env=on("mac"))
    same_curve(read_report(tmp_path / "out"), alone("--variant", "full"))


def test_a_mac_says_what_it_skips(tmp_path):
    code = """
import torch, labkit
from torch.distributed.fsdp import fully_shard
from labkit.cli import training

def shard(rank, world_size):
    return fully_shard(torch.nn.Linear(2, 2)).weight.device.type

verdict = labkit.check("dequantize_nf4", lambda codes, scales, shape: scales)
result = [torch._C._get_accelerator().type, labkit.spawn(shard), verdict.headline, verdict.passed, training.sft(["--variant", "qlora"])]
"""
    accelerator, devices, headline, passed, status = result_on("mac", code, tmp_path)
    assert (accelerator, devices, passed, status) == ("mps", ["cpu", "cpu"], False, 2)
    assert "skipped" in headline and "bitsandbytes" in headline
