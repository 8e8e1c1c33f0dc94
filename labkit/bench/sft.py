"""`labkit.sft` against the least TRL script that trains the same way: `python -m labkit.bench.sft` is that script."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from labkit import configs
from labkit.bench import Comparison
from labkit.training import batches, encoding, models, orders, runs, startup, tiny

STEPS, BATCH, RANKS = 60, 8, 2


def against_plain_trl() -> list[Comparison]:
    speeds: dict[str, list[float]] = {"ours": [], "peer": []}
    with tempfile.TemporaryDirectory() as folder:
        tiny.model("tiny", hidden_size=256, intermediate_size=768, num_hidden_layers=4).save_pretrained(
            f"{folder}/model"
        )
        tiny.tokenizer().save_pretrained(f"{folder}/model")
        config = configs.write(folder, processes=RANKS, device="cpu")["ddp"]
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), "-m"]
        for _ in range(3):  # in turns, so that both meet the same load
            ours = ["labkit.sft", "--model", "model", "--max-steps", str(STEPS), "--batch", str(BATCH)]
            for words in (ours, [__name__]):
                subprocess.run([*launch, *words], cwd=folder, check=True, capture_output=True)
            speeds["ours"].append(runs.read_report(runs.latest(f"{folder}/runs"))["tokens_per_second"])
            speeds["peer"].append(json.loads(Path(folder, "peer.json").read_text()))
    ours_ms, peer_ms = (1e6 / statistics.median(speeds[side]) for side in ("ours", "peer"))
    return [
        Comparison(
            "Train on 1,000 tokens: DDP, 2 ranks, 3M parameters", ours_ms, peer_ms, "plain TRL", "ms", at_most=1 / 0.97
        )
    ]


def _plain_script() -> None:
    with startup.heavy_imports():
        from datasets import Dataset
        from transformers import TrainerCallback
        from trl import SFTConfig, SFTTrainer

    marks = []

    class Clock(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                marks.append((time.perf_counter(), logs["num_tokens"]))

    rows = encoding.encode_all(list(orders.training()), models.load_tokenizer("model"), 512).rows
    dataset = Dataset.from_list([rows[i] for i in batches.order(len(rows), BATCH * RANKS, STEPS, 0)])
    same = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        "optim": "adamw_torch",
    }
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = SFTConfig(
        "peer", per_device_train_batch_size=BATCH, max_steps=STEPS, ddp_find_unused_parameters=False, **same, **quiet
    )
    SFTTrainer("model", config, train_dataset=dataset, callbacks=[Clock()]).train()
    if config.process_index == 0:
        Path("peer.json").write_text(json.dumps((marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])))


if __name__ == "__main__":
    _plain_script()
