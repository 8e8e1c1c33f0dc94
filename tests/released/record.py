"""Freeze what a release stores and prints: `python tests/released/record.py [PART ...]`, with that release's own Python.

It uses only the public commands, and writes a folder of archives that is named after the version.
"""

import contextlib
import io
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import labkit
from labkit.cli import main

OUT = Path(__file__).resolve().parent / labkit.__version__

# name: (config, ranks, trainer, options). Each run takes six steps of eight rows, and its checkpoint-2 is kept.
RUNS = {
    "fsdp2": ("fsdp2", 2, "labkit.sft", "--model dense"),
    "zero3": ("zero3", 2, "labkit.sft", "--model dense"),
    "lora-packed": ("ddp", 2, "labkit.sft", "--model dense --variant lora --lora-targets q_proj,v_proj --packing"),
    "ep": ("ddp", 4, "labkit.expert_sft", "--model moe --ep-size 2 --warmup-steps 3"),
    "ep-packed": ("ddp", 2, "labkit.expert_sft", "--model moe --ep-size 2 --experts loop --packing"),
    "qlora": ("fsdp2", 2, "labkit.sft", "--model dense --variant qlora --eval-fraction 0.1 --eval-steps 3"),
}
MODELS = ["Qwen3-8B", "Llama-3.2-3B", "Gemma-2-9B", "Gemma-3-4B", "Phi-4", "7.5B"]
MIXTURES = ["Qwen3-30B-A3B", "Mixtral-8x7B", "Qwen1.5-MoE-A2.7B", "gpt-oss-20b", "DeepSeek-V2-Lite"]
PLAN_FLAGS = {
    "--gpu": ["24GB", "H100", "B200"],
    "--method": ["full", "lora", "qlora"],
    "--precision": ["mixed", "bf16", "fp32"],
    "--batch": [1, 4],
    "--seq-len": [256, 8192],
    "--grad-accum": [1, 4],
    "--loss": ["fused", "full"],
    "--wrap": ["ends", "root"],
    "--optimizer": ["adamw-fused", "adamw-8bit", "sgd"],
}


def run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(shlex.split(command), check=True, env={**os.environ, "PATH": path})


def archive(name, *paths):
    OUT.mkdir(exist_ok=True)
    with zipfile.ZipFile(OUT / f"{name}.zip", "x", zipfile.ZIP_LZMA) as zipped:
        for path in map(Path, paths):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_file():
                    zipped.write(file)


def notebooks():
    run("python -m labkit.course.build solved .")
    archive("notebooks", *sorted(Path().glob("*.ipynb")))


def plans():
    rng, found = random.Random(0), {}
    while len(found) < 400:
        model = rng.choice(MODELS + MIXTURES)
        words = ["plan", model, "--gpus", rng.choice([1, 2, 4, 6, 8, 16, 64])]
        for flag, values in PLAN_FLAGS.items():
            if rng.random() < 0.6:
                words += [flag, rng.choice(values)]
        extras = ["--no-reshard", "--no-checkpointing", "--offload", "--shard-size 2", "--lora-targets o_proj"]
        if model in MIXTURES:
            extras += ["--ep-size 2", "--method moe-lora", "--expert-layout separate"]
        words += [extra for extra in extras if rng.random() < 0.25]
        if len(found) % 20 == 0:
            words.append("--fit")
        elif len(found) % 20 > 1:
            words += ["--strategy", rng.choice(["ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2", "hsdp"])]
        command = " ".join(map(str, words))
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
            status = main([*command.split(), "--json"])
        if status == 0:
            found[command] = json.loads(out.getvalue())
    Path("plans.json").write_text(json.dumps(found))
    archive("plans", "plans.json")


def runs():
    from labkit.models import tiny

    small = {"hidden_size": 8, "intermediate_size": 16, "head_dim": 4, "num_attention_heads": 2}
    for folder, name in (("dense", "tiny"), ("moe", "tiny-mixtral")):
        tiny.model(name, **small).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    rng = random.Random(0)
    rows = [{"prompt": "x" * rng.randint(1, 30), "completion": str(rng.getrandbits(40))} for _ in range(200)]
    rows += rows[:50]  # duplicates, which decide how --eval-fraction splits
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    launches = {}
    for name, (config, ranks, trainer, options) in RUNS.items():
        options += f" --dataset rows.jsonl --max-length 128 --batch {8 // ranks} --max-steps 6 --save-steps 2"
        options += " --learning-rate 0.01"
        labkit.configs.write(f"configs-{ranks}", processes=ranks, device="cpu")
        config = f"configs-{ranks}/{config}.yaml"
        run(f"accelerate launch --config_file {config} -m {trainer} {options} --output-dir {name}")
        launches[name] = {"config": config, "trainer": trainer, "options": options.split()}
        for later in ("checkpoint-4", "checkpoint-6", "final"):
            shutil.rmtree(Path(name, later))
    Path("launches.json").write_text(json.dumps(launches, indent=1))
    archive("runs", "launches.json", "rows.jsonl", "dense", "moe", "configs-2", "configs-4", *RUNS)


def grades():
    run("python -m labkit.course.build solved solved")
    run("labkit init blank")
    right = Path("solved/02_data_parallel.ipynb").read_text()
    Path("class").mkdir()
    Path("class/ana.ipynb").write_text(right.replace(", dist.ReduceOp.AVG", ""))
    shutil.copy("solved/00_first_run.ipynb", "class/bo.ipynb")
    shutil.copy("blank/00_first_run.ipynb", "class/cy.ipynb")
    Path("class/di.ipynb").write_text(right[:999])
    run("labkit grade class --out grades")
    archive("grades", "class", "grades")


if __name__ == "__main__":
    import labkit.configs

    for part in (notebooks, plans, runs, grades):
        if (OUT / f"{part.__name__}.zip").exists() or part.__name__ not in (sys.argv[1:] or [part.__name__]):
            continue
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            part()
