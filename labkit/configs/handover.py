"""From a plan to the commands that run it."""

from __future__ import annotations

import shlex
from typing import Any

from labkit.planner import Plan, setups, sources


def obstacle(plan: Plan) -> str | None:
    """Why no launch of ours matches this plan, or None."""
    setup = plan.setup
    if plan.shape.bare or plan.shape.name == "the config":
        return "name a model, not a size or a dict"
    if setup.strategy == "fsdp1":
        return "labkit writes configs for FSDP2, which replaces FSDP1"
    if (
        setup.loss == "full"
        or (setup.ends_in_root and setup.fsdp)
        or (plan.shape.experts and setup.expert_layout == "separate")
    ):
        return "labkit.sft always fuses the loss and the experts, and wraps as accelerate does"
    if setup.ep_size > 1 and (setup.strategy != "ddp" or setup.method != "full" or setup.precision == "mixed"):
        return "labkit.expert_sft trains in full, in bf16 or fp32, with the dense weights replicated (ddp)"
    if setup.ep_size > 1 and setup.optimizer not in ("adamw", "adamw-fused"):
        return "labkit.expert_sft trains with AdamW"
    return None


def config_options(plan: Plan) -> dict[str, Any]:
    """For `configs.write`."""
    setup = plan.setup
    nodes = setup.gpus // setups.NODE if setup.gpus % setups.NODE == 0 else 1
    options = {
        "processes": setup.gpus,
        "device": "cuda",
        "nodes": nodes,
        "reshard": setup.reshard,
        "offload": setup.offload,
    }
    return options | ({"shard_size": setup.group} if setup.strategy == "hsdp" else {})


def launch_words(plan: Plan, folder: str = "configs") -> list[str]:
    setup = plan.setup
    preset: dict[str, Any] = next(
        (p for name, p in sources.presets().items() if name.lower() == plan.shape.name.lower()), {"hub": []}
    )
    model = (preset["hub"] or [plan.shape.name.removesuffix("/config.json")])[0]
    strategy = "fsdp2" if setup.strategy == "hsdp" and not 1 < setup.group < setup.gpus else setup.strategy
    config = f"{folder}/{strategy}.yaml"
    words = [
        "accelerate",
        "launch",
        "--config_file",
        config,
        "-m",
        "labkit.expert_sft" if setup.ep_size > 1 else "labkit.sft",
    ]
    if config_options(plan)["nodes"] > 1 and setup.ep_size == 1:
        words = ["sbatch", f"{folder}/train.sbatch", config]
    words += [
        "--model",
        model,
        *(["--ep-size", str(setup.ep_size)] if setup.ep_size > 1 else ["--variant", setup.method]),
    ]
    words += ["--batch", str(setup.batch), "--max-length", str(setup.seq_len)]
    names = [
        "grad_accum",
        "precision",
        *["optimizer"] * (setup.ep_size == 1),
    ]  # labkit.expert_sft always uses fused AdamW
    for name in names + ["lora_rank", "lora_targets"] * (setup.method != "full"):
        if (value := getattr(setup, name)) != getattr(setups.Setup(), name):
            words += [f"--{name.replace('_', '-')}", ",".join(value) if isinstance(value, tuple) else str(value)]
    return words + ["--no-checkpointing"] * (not setup.checkpointing)


def commands(plan: Plan) -> str:
    """Two lines for a shell: write the configs, and launch."""
    if reason := obstacle(plan):
        return f"# No launch command: {reason}."
    options = config_options(plan)
    words = ["labkit", "configs", "configs", "--processes", str(options["processes"]), "--device", "cuda"]
    words += ["--nodes", str(options["nodes"])] * (options["nodes"] > 1)
    words += ["--shard-size", str(plan.setup.group)] * ("shard_size" in options)
    words += ["--no-reshard"] * (not options["reshard"]) + ["--offload"] * options["offload"]
    return f"{shlex.join(words)}\n{shlex.join(launch_words(plan))}"
