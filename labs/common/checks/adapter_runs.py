"""Launch a student's TRL script as `accelerate launch` would, and look at the adapter that it saves."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from labkit import machine, noise
from labkit.checks.compare import demand
from labkit.checks.trial import Trial
from labkit.finetune.data import builtin, encoding
from labkit.finetune.models import tiny

from . import scripts

GLOBAL_BATCH = 4
_TRL = ["trl.trainer.sft_trainer", "peft", *(["bitsandbytes"] if machine.is_installed("bitsandbytes") else [])]
# What the launcher makes of labkit's fsdp2.yaml with FULL_STATE_DICT. A test holds them to it.
FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
}


@dataclass
class AdapterRun:
    out: Path
    ranks: list[list[scripts.Step]]
    saved: dict[str, torch.Tensor]

    @property
    def first_step(self) -> scripts.Step:
        return self.ranks[0][0]


class AdapterTask:
    """A model in `folder/model`, and a few conversations in `folder/chats.jsonl`."""

    def __init__(self, trial: Trial, folder: Path, model: Any, rank: int, steps: int = 3) -> None:
        noise.quieten_hugging_face()
        self.trial, self.folder, self.rank, self.steps = trial, folder, rank, steps
        self.learning_rate = round(trial.random.uniform(0.002, 0.005), 4)
        tokenizer = tiny.tokenizer()
        model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        chats = trial.random.sample(builtin.training_examples(), steps * GLOBAL_BATCH)
        rows = [json.dumps({"prompt": chat[:-1], "completion": chat[-1:]}) for chat in chats]
        (folder / "chats.jsonl").write_text("\n".join(rows))
        self.tokens = sum(len(row["input_ids"]) for row in encoding.rows_of(chats, tokenizer))

    def launch(self, strategy: str) -> AdapterRun:
        """Launch the script, and check what every such run must do. `strategy` is single, ddp or fsdp2."""
        folder, world_size = self.folder, 1 if strategy == "single" else 2
        options = {
            "model": folder / "model",
            "data": folder / "chats.jsonl",
            "out": folder / strategy,
            "steps": self.steps,
            "batch": GLOBAL_BATCH // world_size,
            "lr": self.learning_rate,
            "rank": self.rank,
        }
        ranks = scripts.launch(
            self.trial,
            folder,
            options,
            world_size=world_size,
            variables=FSDP2 if strategy == "fsdp2" else {},
            prepare=lambda _: _prepare_rank(folder),
            preload=_TRL,
        )
        counts = [len(steps) for steps in ranks]
        demand(counts == [self.steps] * world_size, f"With --steps {self.steps}, the ranks took {counts} steps.")
        step = ranks[0][0]
        demand(
            len(step["rows"]) == options["batch"],
            f"With --batch {options['batch']}, a rank took {len(step['rows'])} examples.",
        )
        rate = step["learning_rate"]
        demand(
            math.isclose(rate, self.learning_rate),
            f"The first step's rate was {rate:g}, and --lr is {self.learning_rate}.",
        )
        demand(
            step["compute_types"] == ["torch.float32"], "On a CPU it should compute in fp32, and some layers used bf16."
        )
        demand(
            world_size == 1 or step["rows"] != ranks[1][0]["rows"],
            "Both ranks took the same examples: each is training a model of its own. CPU ranks need use_cpu=True.",
        )
        with_loss = sum(step["loss_tokens"] for steps in ranks for step in steps)
        demand(with_loss < self.tokens / 2, "Most of the tokens carried loss. The prompts should not.")
        file = folder / strategy / "adapter_model.safetensors"
        demand(file.is_file(), "--out holds no adapter. Call trainer.save_model, on every rank.")
        return AdapterRun(folder / strategy, ranks, load_file(file))

    def adapters(self, run: AdapterRun) -> dict[str, dict[str, Any]]:
        """Load the saved adapter with PEFT. Return its `rank`, `scale` and more, by the name of each adapted weight."""
        model_folder, out = self.folder / "model", run.out

        def load(*_: Any) -> dict[str, dict[str, Any]]:  # in a rank, because the student's script wrote these files
            from peft import PeftModel
            from peft.tuners.lora import LoraLayer
            from transformers import AutoModelForCausalLM

            noise.quieten_hugging_face()
            model = PeftModel.from_pretrained(
                AutoModelForCausalLM.from_pretrained(model_folder), out, torch_device="cpu"
            )
            found = {}
            for path, layer in model.get_base_model().named_modules():
                if isinstance(layer, LoraLayer) and "default" in layer.lora_B:
                    name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
                    found[name] = {
                        "rank": layer.r["default"],
                        "scale": layer.scaling["default"],
                        "dropout": getattr(layer.lora_dropout["default"], "p", 0),
                        "moved": bool(layer.lora_B["default"].weight.any()),  # every B starts at zero
                    }
            return found

        return self.trial.run(load, preload=_TRL)[0]


def _prepare_rank(folder: Path) -> None:
    stay_in(folder)
    rewrite_nans_as_cuda_does()


def rewrite_nans_as_cuda_does() -> None:
    """Private API: FSDP2 copies its shards with `torch._foreach_copy_`, whose CUDA kernel writes every NaN alike."""
    copy = torch._foreach_copy_

    def copy_rewriting_nans(targets: Any, sources: Any, *others: Any, **options: Any) -> None:
        copy(targets, sources, *others, **options)
        for target in targets:
            if target.is_floating_point():
                target.masked_fill_(target.isnan(), torch.nan)

    torch._foreach_copy_ = copy_rewriting_nans  # type: ignore[assignment]


def stay_in(folder: Path) -> None:
    """Work offline in this folder, so that the check needs no network and leaves nothing in the student's cache."""
    import datasets
    import huggingface_hub

    datasets.disable_progress_bars()
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True


def require_adapters(found: dict[str, dict[str, Any]], wanted: dict[str, int], scale: float) -> None:
    """Demand exactly these adapters. `wanted` has the LoRA rank of each weight that should have one."""
    for name in found:
        demand(name in wanted, f"{name} has an adapter, and should have none.")
    for name, rank in wanted.items():
        demand(name in found, f"{name} has no adapter.")
        own = found[name]
        demand(own["rank"] == rank, f"The adapter of {name} has rank {own['rank']}, and should have {rank}.")
        demand(
            own["scale"] == scale, f"The adapter of {name} is scaled by {own['scale']:g}, and should be by {scale:g}."
        )
        demand(not own["dropout"], f"The adapter of {name} has dropout.")
        demand(own["moved"], f"The saved adapter of {name} has learned nothing: its B is still zero.")


def require_sharded(run: AdapterRun, alone: AdapterRun) -> None:
    demand(
        run.first_step["trained_values"] < 0.75 * alone.first_step["trained_values"],
        "The config asks for FSDP2, but each rank holds the whole adapter: on CPUs, accelerate has fallen back to DDP.",
    )


def require_same_adapter(run: AdapterRun, alone: AdapterRun) -> None:
    shapes = [{name: list(tensor.shape) for name, tensor in side.saved.items()} for side in (run, alone)]
    demand(shapes[0] == shapes[1], "The adapter that two ranks saved has other names or shapes than one process's.")

    def gap(part: str) -> float:
        names = [name for name in alone.saved if part in name]
        got, want = (torch.cat([side.saved[name].flatten() for name in names]) for side in (run, alone))
        return ((got - want).norm() / want.norm()).item()

    demand(
        gap("lora_A") < 0.5,
        "Two launches began from different random adapters. The seed must be the same for all.",
    )
    demand(gap("lora_B") < 0.02, f"The adapter from two ranks is {gap('lora_B'):.0%} away from one process's.")
