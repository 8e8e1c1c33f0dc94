"""Start the trainers as users do."""

import json
import subprocess
import sys

from conftest import BIN, command

from labkit import configs

GLOBAL_BATCH = 8


def words(folder, strategy, *options, ranks=2, module="labkit.sft", out="out", accumulate=1, **settings):
    ranks = 1 if strategy == "single" else ranks
    sizes = ["--batch", GLOBAL_BATCH // ranks // accumulate, "--grad-accum", accumulate]
    tail = ["-m", module, "--output-dir", folder / out, "--max-steps", 6, *sizes, *options]
    if strategy == "single":
        return [sys.executable, *tail]
    config = configs.write(folder / f"my configs {ranks}", processes=ranks, device="cpu", **settings)[strategy]
    return [BIN / "accelerate", "launch", "--config_file", config, *tail]


def train(folder, strategy, *options, out="out", **settings):
    command(*words(folder, strategy, *options, out=out, **settings), cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""})
    return json.loads((folder / out / "report.json").read_text())


def start(argv, **options):
    return subprocess.Popen([str(word) for word in argv], **options)


def same_curve(report, reference, tolerance=1e-5):
    for name in ("losses", "grad_norms"):
        assert len(report[name]) == len(reference[name])
        gap = max(abs(a - b) for a, b in zip(report[name], reference[name], strict=True))
        assert gap < tolerance, f"{name} differ by {gap}"
