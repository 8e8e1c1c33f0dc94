"""Freeze what a release stores: `python tests/released/record.py [PART ...]`, with that release's own Python.

It uses only the public commands, and writes a folder of archives that is named after the version.
"""

import contextlib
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

OUT = Path(__file__).resolve().parent / labkit.__version__
BUILD = "labkit.classroom.build"

# name: (config, ranks, trainer, options). Each run takes six steps of eight rows, and its checkpoint-2 is kept.
RUNS = {
    "fsdp2": ("fsdp2", 2, "labkit.sft", "--model dense"),
    "zero3": ("zero3", 2, "labkit.sft", "--model dense"),
    "lora-packed": ("ddp", 2, "labkit.sft", "--model dense --variant lora --lora-targets q_proj,v_proj --packing"),
    "ep": ("ddp", 4, "labkit.expert_sft", "--model moe --ep-size 2 --warmup-steps 3"),
    "ep-packed": ("ddp", 2, "labkit.expert_sft", "--model moe --ep-size 2 --experts loop --packing"),
    "qlora": ("fsdp2", 2, "labkit.sft", "--model dense --variant qlora --eval-fraction 0.1 --eval-steps 3"),
}
LABS = ("00", "02", "03")  # whose notebooks are kept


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


def without_drawings(path):
    """Return a notebook's text without its pictures, which would be most of the archive."""
    notebook = json.loads(Path(path).read_text())
    for cell in notebook["cells"]:
        cell.pop("attachments", None)
    return json.dumps(notebook, indent=1)


def notebooks():
    run(f"python -m {BUILD} solved solved")
    run("labkit init blank")
    kept = [path for lab in LABS for path in sorted(Path().glob(f"*/{lab}_*.ipynb"))]
    for path in kept:
        path.write_text(without_drawings(path))
    archive("notebooks", *kept)


def runs():
    from labkit.finetune.models import tiny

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
    """Record a term of two downloads, with adjustments, and with a roster and a sheet that are not UTF-8."""
    run(f"python -m {BUILD} solved solved")
    run("labkit init blank")
    right = without_drawings("solved/00_first_run.ipynb")
    downloads = {
        "class/nunezana_1_11_lab.ipynb": right.replace("math.ceil", "math.floor"),
        "class/libo_2_12_lab.ipynb": without_drawings("blank/00_first_run.ipynb"),
        "class/doecy_3_13_lab.ipynb": right[:999],
        "late/libo_LATE_2_21_lab.ipynb": right,
    }
    for name, text in downloads.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    people = ['"Núñez, Ana",1', '"Li, Bo",2', '"Doe, Cy",3', '"Müller, Di",4']
    Path("roster.csv").write_text("\n".join(["Name,ID", *people]), encoding="cp1252")
    sheet = ["Student,ID,Section,Lab 0 (70)", "Points Possible,,,10", *(f"{person},A," for person in people)]
    Path("sheet.csv").write_text("\n".join(sheet), encoding="cp1252")
    run("labkit grade class --out grades --roster roster.csv --sheet sheet.csv --late-penalty 10 --encoding cp1252")
    marks = "student,lab,exercise,score,note\nnunezana,00,review_more_gpus,1.5,très bien\n"
    Path("grades/adjustments.csv").write_text(marks, encoding="utf-8")
    run("labkit grade late --out grades")
    archive("grades", "class", "late", "grades")


if __name__ == "__main__":
    import labkit.configs

    for part in (notebooks, runs, grades):
        if (OUT / f"{part.__name__}.zip").exists() or part.__name__ not in (sys.argv[1:] or [part.__name__]):
            continue
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            part()
