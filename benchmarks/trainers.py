"""Each trainer against its peer: `labkit.sft` against plain TRL, and our expert parallelism against transformers'.

Launched as a module, this is the least TRL script that trains as `labkit.sft` does.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import Comparison
from labkit import configs, noise
from labkit.finetune.data import batches, builtin, encoding
from labkit.finetune.models import loading, tiny
from labkit.finetune.training import folders, startup
from labkit.ranks.api import spawn

STEPS, BATCH, WORLD_SIZE = 60, 8, 2


def against_plain_trl() -> list[Comparison]:
    speeds: dict[str, list[float]] = {"ours": [], "peer": []}
    with tempfile.TemporaryDirectory() as folder:
        tiny.model("tiny", hidden_size=256, intermediate_size=768, num_hidden_layers=4).save_pretrained(
            f"{folder}/model"
        )
        tiny.tokenizer().save_pretrained(f"{folder}/model")
        config = configs.write(folder, processes=WORLD_SIZE, device="cpu")["ddp"]
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), "-m"]
        for _ in range(3):  # in turns, so that both meet the same load
            ours = ["labkit.sft", "--model", "model", "--max-steps", str(STEPS), "--batch", str(BATCH)]
            for words in (ours, [__name__]):
                subprocess.run([*launch, *words], cwd=folder, check=True, capture_output=True)
            speeds["ours"].append(folders.read_report(folders.latest_run(f"{folder}/runs"))["tokens_per_second"])
            speeds["peer"].append(json.loads(Path(folder, "peer.json").read_text()))
    ours_ms, peer_ms = (1e6 / statistics.median(speeds[side]) for side in ("ours", "peer"))
    return [
        Comparison(
            "Train on 1,000 tokens: DDP, 2 ranks, 3M parameters", ours_ms, peer_ms, "plain TRL", "ms", at_most=1 / 0.97
        )
    ]


def against_transformers() -> list[Comparison]:
    noise.quieten_hugging_face()
    comparisons = []
    for experts, top_k, inner in ((8, 2, 512), (128, 8, 64)):
        sizes = {
            "hidden_size": 256,
            "num_experts": experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": inner,
        }
        with tempfile.TemporaryDirectory() as folder:
            tiny.model("tiny-moe", **sizes).save_pretrained(folder)
            ours, peer = spawn(_time_expert_steps, folder, timeout=900)[0]
        what = f"Forward, backward and reductions: {experts} experts, EP 2, 512 tokens a rank"
        comparisons.append(Comparison(what, ours, peer, "transformers", at_most=1))
    return comparisons


def _time_expert_steps(rank: int, world_size: int, folder: str) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM, DistributedConfig

    from benchmarks.ranks import in_turns
    from labkit.finetune.parallel import moe_model
    from labkit.finetune.training.expert_loop import compute_gradients
    from labkit.kernel_support import KernelChoice
    from labkit.parallel import ExpertMesh

    noise.quieten_hugging_face()
    mesh = ExpertMesh.build("cpu", world_size)
    choice = KernelChoice("grouped", "fp32")
    ours, _ = moe_model.load(folder, choice, mesh, torch.device("cpu"))
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(fsdp_size=world_size, ep_size=world_size)
    ).train()
    tokens = torch.randint(512, (4, 128))
    batch = moe_model.collate([{"input_ids": row, "labels": row} for row in tokens.tolist()], choice)
    sides = [
        (ours, lambda: compute_gradients(ours, mesh, choice, [batch], world_size * len(batch.targets))),
        (theirs, lambda: theirs(tokens, labels=tokens, use_cache=False).loss.backward()),
    ]
    return in_turns(sides, 18)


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

    rows = encoding.rows_of(builtin.training_examples(), loading.load_tokenizer("model"))
    dataset = Dataset.from_list([rows[i] for i in batches.order(len(rows), BATCH * WORLD_SIZE, STEPS, 0)])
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
