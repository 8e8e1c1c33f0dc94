"""Save models of real sizes with random weights, so that nothing has to be downloaded."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from labkit import planner
from labkit.finetune.acceptance.checks import Skipped
from labkit.finetune.acceptance.rig import Rig, own_device
from labkit.finetune.models import tiny


def saved(rig: Rig, config: dict[str, Any]) -> Path:
    """Return a folder with this model in bf16, and with the tiny models' tokenizer."""

    def make() -> Path:
        folder = rig.new_folder()
        require_disk(rig, 2 * planner.load_shape(config).total_params)
        rig.call(_save, config, folder)
        return folder

    return rig.once(json.dumps(config), make)


def require_disk(rig: Rig, size: float) -> None:
    free = shutil.disk_usage(rig.folder).free
    if free < 1.1 * size:
        raise Skipped(f"it needs {1.1 * size / 1e9:.0f} GB of disk, and {free / 1e9:.0f} GB are free: set TMPDIR")


def _save(config: dict[str, Any], folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with own_device():  # a CPU would need minutes to draw billions of random numbers
        model_config = AutoConfig.for_model(**config | tiny.SPECIAL_TOKENS)
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")  # a shard passes through the host's memory
    tiny.tokenizer().save_pretrained(folder)
