"""The time and the memory before the first step, on a large file, against plain TRL.

Launched as a module, this is the least TRL script that takes a step on the same file with the same loss mask.
"""

from __future__ import annotations

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import Comparison
from labkit import configs, noise, processes
from labkit.finetune.data import builtin
from labkit.finetune.models import tiny

ROWS, WORLD_SIZE = 100_000, 2


def against_plain_trl() -> list[Comparison]:
    import trl

    noise.quieten_hugging_face()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.model("tiny").save_pretrained(folder / "model")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
        tokenizer.save_pretrained(folder / "model")
        _write_chats(folder / "chats.jsonl")
        file_mb = (folder / "chats.jsonl").stat().st_size / 1e6

        config = configs.write(folder, processes=WORLD_SIZE, device="cpu")["ddp"]
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), "-m"]
        ours = [*launch, "labkit.sft", "--model", "model", "--dataset", "chats.jsonl", "--max-steps", "1"]
        _, few_rows_mb = watch([*ours, "--max-examples", "100"], folder, WORLD_SIZE)
        seconds, peak_mb = watch(ours, folder, WORLD_SIZE)
        peer_seconds, _ = watch([*launch, __name__], folder, WORLD_SIZE)
    what = f"{ROWS:,} chats ({file_mb:.0f} MB) on {WORLD_SIZE} ranks"
    return [
        Comparison(f"Launch and take one step: {what}", seconds, peer_seconds, "plain TRL", at_most=1),
        Comparison(f"Memory, beyond that of a run on 100: {what}", peak_mb - few_rows_mb, file_mb, "the file", "MB", 5),
    ]


def _write_chats(path: Path) -> None:
    """Write a large file of chats.

    Half of the words are unknown to the tiny tokenizer, and take a token for each letter.
    """
    rng = random.Random(0)
    words = [*builtin.CITIES, *builtin.GOODS, *("".join(rng.choices("abcdefghij", k=5)) for _ in range(24))]
    with path.open("w") as file:
        for _ in range(ROWS):
            chat = [{"role": role, "content": " ".join(rng.choices(words, k=13))} for role in ["user", "assistant"] * 2]
            print(json.dumps({"messages": chat}), file=file)


def watch(command: list[str], folder: Path, world_size: int) -> tuple[float, float]:
    """Run the command. Return its seconds, and the sum of the ranks' peak resident memory in MB."""
    peaks: dict[int, int] = {}
    began = time.perf_counter()
    with (folder / "log").open("w") as log:
        launcher = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    while launcher.poll() is None:
        for rank in processes.descendants(launcher.pid):
            with contextlib.suppress(psutil.Error):
                peaks[rank.pid] = max(peaks.get(rank.pid, 0), rank.memory_info().rss)
        time.sleep(0.05)
    if launcher.returncode != 0:
        raise RuntimeError((folder / "log").read_text()[-3000:])
    return time.perf_counter() - began, sum(sorted(peaks.values())[-world_size:]) / 1e6


def _plain_script() -> None:
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    same = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "assistant_only_loss": True}
    config = SFTConfig("peer", max_steps=1, max_length=512, per_device_train_batch_size=4, save_strategy="no", **same)
    data = load_dataset("json", data_files="chats.jsonl", split="train", cache_dir="cache")
    trainer = SFTTrainer("model", config, train_dataset=data)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    _plain_script()
