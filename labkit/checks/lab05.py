"""Checks for lab 05."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml

from labkit.checks import models
from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.configs import doctor
from labkit.configs.reading import lookup
from labkit.models import tiny
from labkit.ranks.recording import span

_QWEN3 = ["transformers.models.qwen3.modeling_qwen3", "transformers.models.auto.modeling_auto"]


def _full_tensor(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@exercise(
    {
        "every weight is sharded": (2, False, ""),
        "one layer is gathered at a time": (2, False, "units"),
        "a tied head, three ranks": (3, True, ""),
    }
)
def shard_model(trial: Trial, world_size: int, tied: bool, aspect: str) -> None:
    model = tiny.model("tiny", tie_word_embeddings=tied, num_hidden_layers=3).double()
    tokens = torch.randint(512, (world_size, 1, 6))

    def observe(answer: Any, rank: int) -> Any:
        answer(model, dist.init_device_mesh("cpu", (world_size,)))
        plain = [name for name, p in model.named_parameters() if not hasattr(p, "full_tensor")]
        if plain:
            return plain, None
        with span("forward"):
            logits = model(tokens[rank]).logits
        logits.square().mean().backward()
        return plain, {name: _full_tensor(p.grad) for name, p in model.named_parameters()}

    got = trial.run(observe, world_size, preload=_QWEN3)
    unsharded, _ = got[0]
    if unsharded:
        raise Wrong(f"{unsharded[0]} is not sharded. The model itself needs a fully_shard too, last.")
    model(tokens.flatten(0, 1)).logits.square().mean().backward()
    same_on_all([gradients for _, gradients in got], models.gradients(model), "The gradients", tolerance=1e-5)
    if aspect == "units":
        sizes = [call.bytes for call in trial.calls("all_gather", within="forward")]
        demand(
            len(sizes) > 3,
            f"Forward made {len(sizes)} gather(s), so the whole model was in memory at once. Shard each layer.",
        )
        demand(
            len(sizes) <= 6,
            f"Forward made {len(sizes)} small gathers for 3 layers, and each pays the latency. Shard whole layers.",
        )


@exercise(
    {
        "four ranks in groups of two": (4, 2),
        "six ranks in groups of three": (6, 3),
        "six ranks in groups of two": (6, 2),
    }
)
def hybrid_mesh(trial: Trial, world_size: int, group: int) -> None:
    def observe(answer: Any, rank: int) -> Any:
        mesh = answer(group)
        return [dist.get_process_group_ranks(mesh.get_group(dim)) for dim in range(mesh.ndim)]

    for rank, got in enumerate(trial.run(observe, world_size)):
        demand(len(got) == 2, "The mesh needs two dimensions.")
        node = [other for other in range(world_size) if other // group == rank // group]
        demand(
            got[1] == node,
            f"Rank {rank} would shard with ranks {got[1]}, and its node is {node}. FSDP shards along the last dimension.",
        )


def _examine(name: str, text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text, encoding="utf-8")
        for finding in doctor.examine(Path(folder, name), model="Qwen3-8B"):
            demand(finding.level != "error", f"{finding.key}: {finding.problem} {finding.fix}")


def _wants(config: Any, brief: dict[str, Any], why: str) -> None:
    for path, value in brief.items():
        found = lookup(config, *path.split("."))
        demand(str(found).lower() == str(value).lower(), f"{path} is {found}. {why}")


@exercise(
    {
        "the ranks": (
            {"distributed_type": "FSDP", "num_processes": 16, "num_machines": 2},
            "The world size counts the ranks of all nodes.",
        ),
        "the memory": (
            {
                "mixed_precision": "bf16",
                "fsdp_config.fsdp_version": 2,
                "fsdp_config.fsdp_reshard_after_forward": False,
                "fsdp_config.fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            },
            "The brief asks for bf16, and for FSDP2 to gather each layer once.",
        ),
        "loading and saving": (
            {
                "fsdp_config.fsdp_cpu_ram_efficient_loading": True,
                "fsdp_config.fsdp_state_dict_type": "SHARDED_STATE_DICT",
            },
            "Ranks must not each hold the whole model, in loading or in saving.",
        ),
    }
)
def fsdp_config(trial: Trial, brief: dict[str, Any], why: str) -> None:
    text = trial.call()
    demand(isinstance(text, str), "Return the YAML as one string.")
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise Wrong(f"That is not valid YAML: {error}") from None
    _examine("answer.yaml", text)
    _wants(config, brief, why)


@exercise({"the batch": ("batch",), "the memory": ("memory",), "the saved model": ("saving",)})
def deepspeed_config(trial: Trial, aspect: str) -> None:
    world_size = trial.random.choice([2, 4, 8])
    batch = trial.random.choice([2, 3])
    accumulation = trial.random.randint(2, 9)
    config = trial.call(world_size, world_size * batch * accumulation, batch)
    demand(isinstance(config, dict), "Return a dict.")
    _examine("answer.json", json.dumps(config))
    if aspect == "batch":
        brief = {
            "train_batch_size": world_size * batch * accumulation,
            "train_micro_batch_size_per_gpu": batch,
            "gradient_accumulation_steps": accumulation,
        }
        _wants(
            config, brief, "DeepSpeed insists that the batch is GPUs x micro-batch x accumulation, in whole numbers."
        )
    elif aspect == "memory":
        _wants(
            config,
            {"bf16.enabled": True, "zero_optimization.stage": 3, "zero_optimization.offload_optimizer.device": "cpu"},
            "See the brief.",
        )
        demand(
            config["zero_optimization"].get("offload_param", {}).get("device", "none") == "none",
            "The weights should stay on the GPUs.",
        )
    else:
        _wants(
            config,
            {"zero_optimization.stage3_gather_16bit_weights_on_model_save": True},
            "Without it, no rank has whole weights to save.",
        )


@exercise({"from two ranks to two": (2,), "from two ranks to three": (3,), "from two ranks to one": (1,)})
def load_sharded(trial: Trial, world_size: int) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    first = models.mlp()
    other = models.mlp()
    xs = models.batches(2)

    def start(model: Any) -> Any:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        return torch.optim.AdamW(model.parameters(), 0.1)

    def step(model: Any, optimizer: Any, x: torch.Tensor) -> Any:
        optimizer.zero_grad()
        models.loss(model, x).backward()
        optimizer.step()
        return {name: _full_tensor(p).detach().clone() for name, p in model.named_parameters()}

    with tempfile.TemporaryDirectory() as folder:

        def save(_: Any, rank: int) -> Any:
            step(first, optimizer := start(first), xs[0])
            dcp.save(
                dict(zip(("model", "optimizer"), get_state_dict(first, optimizer), strict=True)), checkpoint_id=folder
            )

        def resume(answer: Any, rank: int) -> Any:
            answer(other, optimizer := start(other), folder)
            return step(other, optimizer, xs[1])

        trial.run(save, 2, preload=["torch.distributed.checkpoint.state_dict"])
        got = trial.run(resume, world_size)
    optimizer = torch.optim.AdamW(first.parameters(), 0.1)
    other.load_state_dict(step(first, optimizer, xs[0]))
    emptied = torch.optim.AdamW(other.parameters(), 0.1)
    for p in other.parameters():  # as get_state_dict leaves a fresh optimizer
        emptied.state[p] = {
            "step": torch.tensor(1.0),
            "exp_avg": torch.zeros_like(p),
            "exp_avg_sq": torch.zeros_like(p),
        }
    forgetful = step(other, emptied, xs[1])
    suspects = {"The weights were restored, but AdamW's running means were not.": forgetful}
    same(
        got[0], step(first, optimizer, xs[1]), "The weights one step after resuming", suspects=suspects, tolerance=1e-6
    )
