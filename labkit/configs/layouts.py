"""Find the `Layout` that a config asks for, from its file or, inside a rank, from the launcher's variables."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from labkit import machine
from labkit.configs.reading import is_on, lookup, mesh_sizes, section, zero_stage
from labkit.errors import UserError
from labkit.layout import Layout
from labkit.ranks import launcher

Config = dict[str, Any]


def of_accelerate(config: Config, deepspeed: Config, world_size: int) -> Layout:
    """Return the layout of an accelerate config. `deepspeed` is the DeepSpeed config that belongs to it, if any."""
    mesh = {axis: max(size, 1) for axis, size in mesh_sizes(config).items()}
    tp_size = mesh.get("tp", 1)
    cp_size = mesh.get("cp", 1) * mesh.get("sp", 1)  # accelerate's sp is Ulysses, which also splits the sequence
    if world_size % (tp_size * cp_size):
        raise UserError(
            f"The config's TP and CP sizes multiply to {tp_size * cp_size}, which does not divide {world_size} processes."
        )
    dp_size = world_size // (tp_size * cp_size)
    if config["distributed_type"] == "DEEPSPEED":
        layout = of_deepspeed(deepspeed, dp_size)
    elif config["distributed_type"] == "FSDP":
        layout = _of_fsdp(section(config, "fsdp_config"), mesh, dp_size)
    else:
        layout = Layout.preset("ddp", dp_size)
    if world_size == tp_size > 1 and layout.engine == "fsdp2" and not layout.offload:
        return Layout.preset("fsdp2", world_size, tp_size=tp_size)  # this drops FSDP, which has no ranks left
    return dataclasses.replace(layout, tp_size=tp_size, cp_size=cp_size)


def of_deepspeed(config: Config, dp_size: int) -> Layout:
    stage = zero_stage(config)
    if stage == 0:
        return Layout(replicas=dp_size, engine="deepspeed")
    offload = lookup(config, "zero_optimization", "offload_optimizer", "device") in ("cpu", "nvme")
    offload = offload or lookup(config, "zero_optimization", "cpu_offload") is True  # the older spelling
    return Layout(shards=dp_size, engine="deepspeed", stage=stage, offload=offload)


def _of_fsdp(fsdp: Config, mesh: dict[str, int], dp_size: int) -> Layout:
    offload = is_on(fsdp.get("fsdp_offload_params"))
    if str(fsdp.get("fsdp_version")) == "2":
        reshard = str(fsdp.get("fsdp_reshard_after_forward")).lower() != "false"
        if mesh.get("dp_replicate", 1) == 1:
            return Layout.preset("fsdp2", dp_size, reshard=reshard, offload=offload)
        shard_size = mesh.get("dp_shard", 1)
        return Layout.preset("hsdp", dp_size, shard_size=shard_size, reshard=reshard, offload=offload)

    strategy = str(fsdp.get("fsdp_sharding_strategy")).upper()  # by name or by number
    if strategy in ("NO_SHARD", "3"):
        return Layout(replicas=dp_size, engine="fsdp1")
    return Layout.preset("fsdp1", dp_size, reshard=strategy not in ("SHARD_GRAD_OP", "2"), offload=offload)


def deepspeed_from_section(settings: Config) -> Config:
    """Return the DeepSpeed config that accelerate makes from its `deepspeed_config` section, when it has no file."""
    offload = {"device": settings.get("offload_optimizer_device")}
    config: Config = {"zero_optimization": {"stage": settings.get("zero_stage", 2), "offload_optimizer": offload}}
    config["gradient_accumulation_steps"] = "auto"
    for key in ("gradient_accumulation_steps", "gradient_clipping"):
        with contextlib.suppress(KeyError, TypeError, ValueError):  # absent, "auto" or "none"
            config[key] = float(settings[key])
    return config


def precision_of(mixed_precision: str | None, deepspeed: Config, of_card: str) -> str:
    """Return the precision that the configs ask `labkit.sft` for. `of_card` is the default for this card."""
    bf16 = lookup(deepspeed, "bf16", "enabled")
    fp16 = lookup(deepspeed, "fp16", "enabled")
    if bf16 is True:
        return "mixed"
    if fp16 is True:
        return "fp16"
    if (of_card == "mixed" and bf16 == "auto") or (of_card == "fp16" and fp16 == "auto"):
        return of_card
    if bf16 is not None:
        return "fp32"
    if mixed_precision is None:
        return of_card
    return {"no": "fp32", "bf16": "mixed"}.get(mixed_precision, mixed_precision)


def of_this_launch() -> Layout:
    """Return this rank's layout. accelerate passes its config to the ranks as variables, with the keys in capitals."""
    config: Config = {"distributed_type": "MULTI_GPU", "parallelism_config": _variables("PARALLELISM_CONFIG_")}
    if launcher.flag("ACCELERATE_USE_DEEPSPEED"):
        config["distributed_type"] = "DEEPSPEED"
        return of_accelerate(config, deepspeed_of_this_launch(), launcher.world_size())
    if launcher.flag("ACCELERATE_USE_FSDP") and not _is_lone_cpu_rank():
        config.update(distributed_type="FSDP", fsdp_config=_variables("FSDP_"))
    return of_accelerate(config, {}, launcher.world_size())


def _is_lone_cpu_rank() -> bool:
    """Return whether this is one CPU process, which needs no FSDP. On a card or with offload, FSDP still changes memory."""
    return launcher.world_size() == 1 and not launcher.flag("FSDP_OFFLOAD_PARAMS") and not machine.card_count()


def deepspeed_file_of_this_launch() -> Path | None:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    return None if path == "none" else Path(path)


def deepspeed_of_this_launch() -> Config:
    variables = _variables("ACCELERATE_GRADIENT_") | _variables("ACCELERATE_DEEPSPEED_")
    settings = {key.removeprefix("accelerate_").removeprefix("deepspeed_"): value for key, value in variables.items()}
    path = deepspeed_file_of_this_launch()
    if path is None:
        return deepspeed_from_section(settings)
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is not JSON that accelerate can read ({error}).") from None
    if lookup(config, "zero_optimization", "stage") == "auto":
        config["zero_optimization"]["stage"] = settings.get("zero_stage", 2)
    return config


def _variables(prefix: str) -> dict[str, str]:
    return {name.lower(): value for name, value in os.environ.items() if name.startswith(prefix)}
