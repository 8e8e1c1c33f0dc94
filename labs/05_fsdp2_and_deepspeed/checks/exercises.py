"""The checks of this lab's exercises."""

from __future__ import annotations

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.configs import doctor
from labkit.configs.reading import Finding, lookup
from labkit.finetune.models import tiny
from labkit.ranks.recording import span

from ...common.checks import models

_QWEN3 = ["transformers.models.qwen3.modeling_qwen3", "transformers.models.auto.modeling_auto"]


def _full_tensor(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@exercise(
    {
        "every weight is sharded": ((2, 2), False, ""),
        "one layer is gathered at a time": ((2,), False, "units"),
        "a tied head, three ranks": ((3,), True, ""),
    }
)
def shard_model(trial: Trial, mesh_shape: tuple[int, ...], tied: bool, aspect: str) -> None:
    world_size = math.prod(mesh_shape)
    model = tiny.model("tiny", tie_word_embeddings=tied, num_hidden_layers=3 if aspect else 4).double()
    tokens = torch.randint(512, (world_size, 1, 6))

    def observe(answer: Any, rank: int) -> Any:
        mesh = dist.init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
        answer(model, mesh)
        for name, p in model.named_parameters():
            demand(
                getattr(p, "device_mesh", mesh).shape == mesh_shape,
                f"{name} is sharded over all the ranks, and not over the given mesh. Pass the mesh in every call.",
            )
        plain = [name for name, p in model.named_parameters() if not hasattr(p, "full_tensor")]
        if plain:
            return plain, None, None
        with span("forward"):
            logits = model(tokens[rank]).logits
        still_whole = [not hasattr(next(layer.parameters()), "full_tensor") for layer in model.model.layers]
        logits.square().mean().backward()
        return plain, {name: _full_tensor(p.grad) for name, p in model.named_parameters()}, still_whole

    got = trial.run(observe, world_size, preload=_QWEN3)
    unsharded, _, still_whole = got[0]
    demand(len(unsharded) < len(list(model.parameters())), "No weight is sharded. Change the model in place.")
    if unsharded:
        raise Wrong(f"{unsharded[0]} is not sharded. The model itself needs a fully_shard too, last.")
    model(tokens.flatten(0, 1)).logits.square().mean().backward()
    same_on_all([gradients for _, gradients, _ in got], models.gradients(model), "The gradients", tolerance=1e-5)
    if aspect == "units":
        sizes = [call.bytes for call in trial.calls("all_gather", within="forward")]
        one_layer = sum(p.nbytes for p in model.model.layers[0].parameters())
        demand(
            max(sizes) < 2 * one_layer,
            f"One gather brought as much as {max(sizes) / one_layer:.1f} layers. Shard each layer by itself.",
        )
        demand(
            len(sizes) <= 6,
            f"Forward made {len(sizes)} small gathers for 3 layers, and each pays the latency. Shard whole layers.",
        )
        demand(
            not any(still_whole[:-1]),  # backward needs the last one at once, so that one may stay
            "The layers are still whole after their forward pass, so by its end the whole model is. Let them reshard.",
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
        from torch.distributed.fsdp import fully_shard

        mesh = answer(group)
        demand(isinstance(mesh, dist.DeviceMesh), "Return the mesh.")
        demand(mesh.ndim == 2, "The mesh needs two dimensions.")
        demand(mesh.mesh_dim_names, "fully_shard refuses a mesh whose dimensions have no names: pass mesh_dim_names.")
        fully_shard(torch.nn.Linear(6, 6), mesh=mesh)
        return [dist.get_process_group_ranks(mesh.get_group(dim)) for dim in range(mesh.ndim)]

    for rank, got in enumerate(trial.run(observe, world_size)):
        node = [other for other in range(world_size) if other // group == rank // group]
        demand(
            got[1] == node,
            f"Rank {rank} would shard with ranks {got[1]}, and its node is {node}. FSDP shards along the last dimension.",
        )


def _errors(name: str, text: str) -> list[Finding]:
    """Return the errors that the doctor finds in a file with this name and text."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text, encoding="utf-8")
        return [finding for finding in doctor.examine(Path(folder, name), model="Qwen3-8B") if finding.level == "error"]


def _wants(config: Any, path: str, value: Any, why: str, *, default: Any = None) -> None:
    """Demand a value in a config. `default` is the value that the library uses if the key is left out."""
    found = lookup(config, *path.split("."))
    in_effect = default if found is None else found
    demand(str(in_effect).lower() == str(value).lower(), f"{path} is {'not set' if found is None else found}. {why}")


@exercise({"the ranks": ("ranks",), "the memory": ("memory",), "loading and saving": ("host",)})
def fsdp_config(trial: Trial, aspect: str) -> None:
    from accelerate.commands.launch import launch_command_parser

    text = trial.call()
    demand(isinstance(text, str), "Return the YAML as one string.")
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise Wrong(f"That is not valid YAML: {error}") from None
    for found in _errors("answer.yaml", text):
        is_about_meeting = found.key.startswith(("main_process", "machine_rank", "gpu_ids", "mpirun_config"))
        demand(is_about_meeting and aspect != "ranks", f"{found.key}: {found.problem} Fix: {found.fix}")
    launcher = launch_command_parser()

    def wants(path: str, value: Any, why: str) -> None:
        _wants(config, path, value, why, default=launcher.get_default(path.rpartition(".")[2]))

    wants("distributed_type", "FSDP", "The brief asks for FSDP2.")
    if aspect == "ranks":
        wants("num_processes", 16, "The world size counts the ranks of all nodes.")
        wants("num_machines", 2, "The job has two nodes.")
        _wants(config, "use_cpu", False, "The job runs on GPUs.", default=False)
        cards = str(config.get("gpu_ids") or "all")
        demand(
            cards == "all" or len(set(cards.split(",")) - {"-1"}) == 8, f"gpu_ids is {cards}. Each node uses 8 GPUs."
        )
        backend = lookup(config, "mpirun_config", "rdzv_backend")
        demand(backend != "loopback", "With the loopback rendezvous, the other node could never join.")
    elif aspect == "memory":
        wants("mixed_precision", "bf16", "The brief asks for bf16.")
        wants("fsdp_config.fsdp_version", 2, "The brief asks for FSDP2.")
        wants("fsdp_config.fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "Each decoder layer should be a unit.")
        wants("fsdp_config.fsdp_reshard_after_forward", False, "So backward gathers each layer a second time.")
    else:
        wants("fsdp_config.fsdp_cpu_ram_efficient_loading", True, "So every rank loads the whole model.")
        sharded = "SHARDED_STATE_DICT"  # which is also what FSDP2 does if it is not told
        _wants(
            config, "fsdp_config.fsdp_state_dict_type", sharded, "So a save gathers the whole model.", default=sharded
        )
        wants("fsdp_config.fsdp_offload_params", False, "That puts the model states into the nodes' scarce RAM.")


@exercise({"the batch": ("batch",), "the memory": ("memory",), "the saved model": ("saving",)})
def deepspeed_config(trial: Trial, aspect: str) -> None:
    world_size = trial.random.choice([2, 4, 8])
    batch = trial.random.choice([2, 3])
    accumulation = trial.random.randint(2, 9)
    config = trial.call(world_size, world_size * batch * accumulation, batch)
    demand(isinstance(config, dict), "Return a dict.")
    demand(
        '"auto"' not in json.dumps({**config, "_comments": None}), 'Only a trainer fills in "auto": write the value.'
    )
    for found in _errors("answer.json", json.dumps(config)):
        raise Wrong(f"{found.key}: {found.problem}" + ("" if "auto" in found.fix else f" Fix: {found.fix}"))
    if aspect == "batch":
        sizes = {
            "train_batch_size": world_size * batch * accumulation,
            "train_micro_batch_size_per_gpu": batch,
            "gradient_accumulation_steps": accumulation,
        }
        given = [key for key in sizes if config.get(key) is not None]
        demand(len(given) >= 2, f"Give at least two of {', '.join(sizes)}. DeepSpeed works out the third.")
        for key in given:
            why = f"For {world_size} GPUs it should be {sizes[key]}: the batch is GPUs x micro-batch x accumulation, in whole numbers."
            _wants(config, key, sizes[key], why)
    elif aspect == "memory":
        section = "bfloat16" if "bfloat16" in config else "bf16"  # DeepSpeed reads both
        _wants(config, f"{section}.enabled", True, "The brief asks for bf16.")
        _wants(config, "zero_optimization.stage", 3, "Only stage 3 shards everything.")
        _wants(config, "zero_optimization.offload_optimizer.device", "cpu", "Its state belongs in the host's memory.")
        _wants(
            config, "zero_optimization.offload_param.device", "none", "The weights stay on the GPUs.", default="none"
        )
    else:
        path = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        _wants(config, path, True, "Without it, no rank has whole weights to save.")


@exercise({"from two ranks to two": (2,), "from two ranks to three": (3,), "from two ranks to one": (1,)})
def load_sharded(trial: Trial, world_size: int) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    first = models.mlp()
    other = models.mlp()
    xs = models.batches(2)
    later_rate = trial.random.uniform(0.02, 0.06)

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
            optimizer.param_groups[0]["lr"] = later_rate  # as a schedule would
            dcp.save(
                dict(zip(("model", "optimizer"), get_state_dict(first, optimizer), strict=True)), checkpoint_id=folder
            )

        def resume(answer: Any, rank: int) -> Any:
            answer(other, optimizer := start(other), folder)
            loaded = {name: _full_tensor(p).detach().clone() for name, p in other.named_parameters()}
            means = [_full_tensor(state["exp_avg"]).clone() for state in optimizer.state.values()]
            return loaded, means, optimizer.param_groups[0]["lr"], step(other, optimizer, xs[1])

        trial.run(save, 2, preload=["torch.distributed.checkpoint.state_dict"])
        got = trial.run(resume, world_size)
    loaded, means, rate, stepped = got[0]
    optimizer = torch.optim.AdamW(first.parameters(), 0.1)
    suspects = {"They are still the fresh model's.": dict(other.named_parameters())}
    same(loaded, step(first, optimizer, xs[0]), "The loaded weights", suspects=suspects, tolerance=1e-6)
    demand(any(mean.any() for mean in means), "The weights were restored, but AdamW's running means were not.")
    demand(
        rate == later_rate,
        f"The tensors were restored, but the learning rate is {rate:g}, and was saved as {later_rate:g}. "
        "Hand the loaded dicts back with set_state_dict.",
    )
    optimizer.param_groups[0]["lr"] = later_rate
    same(stepped, step(first, optimizer, xs[1]), "The weights one step after resuming", tolerance=1e-6)
