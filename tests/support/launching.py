"""Start the trainers with the command lines that users type."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

import labkit
from labkit import cli, configs
from tests.support import BIN, command, until_the_end, warm_server

GLOBAL_BATCH = 8
# 17 validation rows: with 2 ranks, or 4, some ranks have one batch fewer than others.
VALIDATED = ("--max-examples", 68, "--eval-fraction", 0.25, "--eval-steps", 2)


def words(folder, strategy, *options, ranks=2, module="labkit.sft", out="out", accumulate=1, cold=False, **settings):
    """`cold` is the real launcher, with fresh interpreters. Use it where the launch itself is what is tested."""
    programs = BIN if cold else warm_server()[0]
    ranks = 1 if strategy == "single" else ranks
    replicas = ranks // settings.get("tp_size", 1)
    sizes = ["--batch", GLOBAL_BATCH // replicas // accumulate, "--grad-accum", accumulate]
    tail = ["-m", module, "--output-dir", folder / out, "--max-steps", 6, *sizes, *options]
    if strategy == "single":
        return [programs / "python", *tail]
    config = configs.write(folder / f"my configs {ranks}", processes=ranks, device="cpu", **settings)[strategy]
    return [programs / "accelerate", "launch", "--config_file", config, *tail]


def train(folder, strategy, *options, out="out", **settings):
    command(*words(folder, strategy, *options, out=out, **settings), cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    return labkit.read_report(folder / out)


@functools.cache
def shared_run(*options, module="labkit.sft"):
    """Return the folder of a run in one process. All the tests with these options share it, and must not change it."""
    folder = Path(until_the_end.enter_context(tempfile.TemporaryDirectory()))
    train(folder, "single", *options, module=module)
    return folder / "out"


def alone(*options, module="labkit.sft"):
    """Return the report of that shared run, as the reference for a parallel one."""
    return labkit.read_report(shared_run(*options, module=module))


def start(argv, **options):
    return subprocess.Popen([str(word) for word in argv], **options)


def same_curve(report, reference, tolerance=1e-5):
    for name in ("losses", "grad_norms"):
        assert len(report[name]) == len(reference[name]) > 0
        gaps = [abs(a - b) for a, b in zip(report[name], reference[name], strict=True)]
        assert all(gap < tolerance for gap in gaps), f"{name} differ by {gaps}"  # max() would hide a NaN
    evals = reference.get("eval_losses", [])
    assert [entry["step"] for entry in report["eval_losses"]] == [entry["step"] for entry in evals]
    assert all(abs(a["loss"] - b["loss"]) < tolerance for a, b in zip(report["eval_losses"], evals, strict=True))


def gap(model, report):
    with torch.no_grad():
        logits = model.train()(torch.tensor([report["sample"]["input_ids"]])).logits[0, -1, :32]
    return (logits - torch.tensor(report["sample"]["last_logits"])).abs().max()


def merged_gap(saved, report, *options):
    """Between the logits that the run saw at its end, and those of `labkit merge`'s model in plain transformers."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        assert cli.main(["merge", str(saved), "--out", folder, *options]) == 0
        assert "adapter_config.json" not in os.listdir(folder) and "tokenizer.json" in os.listdir(folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert not hasattr(model.config, "quantization_config")
        return gap(model, report)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
