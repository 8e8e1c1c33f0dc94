"""From a plan to the commands that run it."""

from __future__ import annotations

import shlex
from typing import Any

from labkit.layout import GPUS_PER_NODE, Layout
from labkit.planner import Plan, Setup, sources
from labkit.planner.setups import as_flag


def for_shell(plan: Plan) -> str:
    """Two lines: one writes the configs, and one launches."""
    if reason := obstacle(plan):
        return f"# No launch command: {reason}."
    return f"{shlex.join(_configs_words(plan))}\n{shlex.join(launch_words(plan))}"


def obstacle(plan: Plan) -> str | None:
    """Why no launch of ours matches this plan, or None."""
    setup, layout = plan.setup, plan.layout
    if plan.shape.bare or plan.shape.name == sources.UNNAMED:
        return "name a model, not a size or a dict"
    if layout.engine == "fsdp1":
        return "labkit writes configs for FSDP2, which replaces FSDP1"
    separate_experts = plan.shape.experts and setup.expert_layout == "separate"
    if setup.loss == "full" or setup.ends_in_root or separate_experts:
        return "labkit.sft always fuses the loss and the experts, and wraps as accelerate does"
    if layout.ep_size > 1:
        if layout.engine != "ddp" or not setup.trains_base:
            return "labkit.expert_sft trains in full, with the dense weights replicated (ddp)"
        if setup.optimizer not in ("adamw", "adamw-fused"):
            return "labkit.expert_sft trains with AdamW"
    return None


def config_options(plan: Plan) -> dict[str, Any]:
    """The arguments of `configs.write`, which are also the flags of `labkit configs`. Defaults are left out."""
    options: dict[str, Any] = {"processes": plan.layout.world_size, "device": "cuda"}
    if _nodes(plan.layout) > 1:
        options["nodes"] = _nodes(plan.layout)
    if plan.setup.strategy == "hsdp":
        options["shard_size"] = plan.layout.shards
    if not plan.setup.reshard:
        options["reshard"] = False
    if plan.layout.offload:
        options["offload"] = True
    return options


def _configs_words(plan: Plan) -> list[str]:
    words = ["labkit", "configs", "configs"]
    for name, value in config_options(plan).items():
        words += as_flag(name, value)
    return words


def _nodes(layout: Layout) -> int:
    full_nodes, left_over = divmod(layout.world_size, GPUS_PER_NODE)
    return 1 if left_over else full_nodes


def launch_words(plan: Plan, folder: str = "configs") -> list[str]:
    """`folder` is where the configs have been written."""
    layout = plan.layout
    name = "fsdp2" if layout.is_hybrid and layout.shards == 1 else layout.name  # no hsdp.yaml has groups of one
    config = f"{folder}/{name}.yaml"
    if layout.ep_size > 1:
        launcher = ["accelerate", "launch", "--config_file", config, "-m", "labkit.expert_sft"]
    elif _nodes(layout) > 1:
        launcher = ["sbatch", f"{folder}/train.sbatch", config]
    else:
        launcher = ["accelerate", "launch", "--config_file", config, "-m", "labkit.sft"]
    return [*launcher, "--model", _model_to_load(plan.shape.name), *_trainer_flags(plan.setup)]


def _model_to_load(name: str) -> str:
    """A preset's Hub id, or the folder of a config.json."""
    for preset_name, preset in sources.presets().items():
        if preset_name.lower() == name.lower() and preset["hub"]:
            return preset["hub"][0]
    return name.removesuffix("/config.json")


def _trainer_flags(setup: Setup) -> list[str]:
    unless_default = ["grad_accum"]
    if setup.layout.ep_size > 1:
        words = as_flag("ep_size", setup.layout.ep_size)  # labkit.expert_sft has one method and one optimizer
        words += as_flag("precision", setup.precision)  # its default is not the planner's
    else:
        words = as_flag("variant", setup.method)
        unless_default += ["precision", "optimizer"]
    if not setup.trains_base:
        unless_default += ["lora_rank", "lora_targets"]
    unless_default.append("checkpointing")

    words += as_flag("batch", setup.batch) + as_flag("max_length", setup.seq_len)
    defaults = Setup()
    for name in unless_default:
        if getattr(setup, name) != getattr(defaults, name):
            words += as_flag(name, getattr(setup, name))
    return words
