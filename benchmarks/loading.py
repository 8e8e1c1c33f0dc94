"""The host's memory while a model loads under FSDP2, against plain TRL with the same config.

Launched as a module, this is that plain script.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from benchmarks import Comparison
from benchmarks.startup import watch
from labkit import configs, noise, processes
from labkit.finetune.models import tiny

WORLD_SIZE = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20}


def against_plain_trl() -> list[Comparison]:
    noise.quieten_hugging_face()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.save_task(folder)
        model = tiny.model("tiny", **SIZES).bfloat16()  # as models are published; both sides load it in fp32
        model.save_pretrained(folder / "large")
        tiny.tokenizer().save_pretrained(folder / "large")

        config = configs.write(folder, processes=WORLD_SIZE, device="cpu")["fsdp2"]
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), "-m"]
        ours = [*launch, "labkit.sft", "--variant", "lora", "--batch", "1", "--max-steps", "1", "--model"]
        _, idle_mb = watch([*ours, "model"], folder, WORLD_SIZE)
        _, ours_mb = watch([*ours, "large"], folder, WORLD_SIZE)
        _, peer_mb = watch([*launch, __name__], folder, WORLD_SIZE)
    what = (
        f"Host memory of {WORLD_SIZE} ranks, beyond a tiny model's: LoRA on {4 * model.num_parameters() / 1e6:,.0f} MB"
    )
    return [Comparison(what, ours_mb - idle_mb, peer_mb - idle_mb, "plain TRL", "MB")]


def _plain_script() -> None:
    from datasets import load_dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from labkit.finetune.parallel import sharding

    processes.give_back_large_blocks()  # as labkit.sft does, so that both count only what they hold
    same = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "save_strategy": "no"}
    config = SFTConfig(
        "peer", max_steps=1, per_device_train_batch_size=1, model_init_kwargs={"dtype": "float32"}, **same
    )
    sharding.allow_fsdp_on_cpu(config)
    data = load_dataset("json", data_files="chats.jsonl", split="train", cache_dir="cache")
    adapter = LoraConfig(r=16, target_modules="all-linear")
    trainer = SFTTrainer("large", config, train_dataset=data, peft_config=adapter)
    trainer.train()
    trainer.accelerator.wait_for_everyone()  # A rank that exits straight after FSDP's last collective can abort.
    trainer.accelerator.end_training()


if __name__ == "__main__":
    _plain_script()
