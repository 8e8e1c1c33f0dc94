"""Turn a plan into the commands that run it."""

from __future__ import annotations

import hashlib
import math
import shlex
from pathlib import Path
from typing import Any

from labkit.options import as_flag
from labkit.planner import adapters, sources
from labkit.planner.estimate import Estimate
from labkit.planner.setups import Setup
from labkit.rules import MOST_STEPS

PLACEHOLDER = "YOUR_DATA"  # it is no file and no Hub id, so a launch that still has it is refused
MODEL_PLACEHOLDER = "YOUR_MODEL"  # a pasted config does not say where the weights are
SPARE_HOURS = 1  # in a Slurm job: for loading, checkpoints and validation, which the estimate leaves out
TRIAL_STEPS, TRIAL_TIME = 3, "1:00:00"  # from the second step on, the optimizer's state is there too

LONG_DATASET = "builtin-long"  # the built-in data set whose rows all have the full length


def launch_of(plan: Estimate) -> tuple[list[str], list[str]]:
    """Return the commands that write the configs and launch the planned job, and remarks for the user about them."""
    if reason := obstacle(plan):
        return [], [f"No launch command: {reason}."]
    job = _job_flags(plan)
    launch = [*launch_words(plan), *job, "--output-dir", _output_folder(plan, job), "--resume"]
    remarks = _remarks_on_model(plan)
    if plan.data is None:
        length = "" if plan.setup.total_tokens else " The run takes one epoch of it."
        remarks.append(f"Put your data file in the place of {PLACEHOLDER}.{length}")
    if plan.layout.nodes > 1 and plan.hours is None:
        remarks.append(
            "Put your time limit in the place of YOUR_TIME. It is filled in for a plan that has both a named card and --tokens."
        )
    return [shlex.join(_configs_words(plan)), shlex.join(launch)], remarks


def trial_of(plan: Estimate) -> list[str]:
    """Return the lines for a shell that settle an uncertain plan, by taking a few steps on rows of full length."""
    if not plan.is_uncertain or plan.refusal:
        return []
    if obstacle(plan):
        return [f"# To learn whether it fits, take {TRIAL_STEPS} steps of your own script on rows of full length."]
    # Packed rows are full anyway, and only rows of several examples need the mask.
    data = PLACEHOLDER if plan.setup.packing else LONG_DATASET
    trial = [*launch_words(plan, time_limit=TRIAL_TIME), "--dataset", data, "--max-steps", str(TRIAL_STEPS)]
    remark = f"To learn whether it fits, take {TRIAL_STEPS} steps. The run either prints its peak memory, or runs out of memory."
    if data == PLACEHOLDER:
        remark += f" Put your data file in the place of {PLACEHOLDER}."
    remark = " ".join([remark, *_remarks_on_model(plan)])
    return [f"# {remark}", shlex.join(_configs_words(plan)), shlex.join(trial)]


def _remarks_on_model(plan: Estimate) -> list[str]:
    if not plan.shape.config_json:
        return []
    return [f"A config has no weights. Put the model's Hub id, or its folder, in the place of {MODEL_PLACEHOLDER}."]


def for_shell(plan: Estimate) -> str:
    """Return the launch as text to paste into a shell, with the remarks as comments."""
    lines, remarks = launch_of(plan)
    return "\n".join(lines + [f"# {remark}" for remark in remarks])


def _job_flags(plan: Estimate) -> list[str]:
    """Return the flags that say what the run trains on, and for how long."""
    if plan.data:
        return list(plan.data.flags)
    if plan.setup.total_tokens:
        return ["--dataset", PLACEHOLDER, "--max-steps", str(_steps(plan.setup))]
    return ["--dataset", PLACEHOLDER, "--epochs", "1"]


def _steps(setup: Setup) -> int:
    return math.ceil((setup.total_tokens or 0) / setup.tokens_per_step)


def _output_folder(plan: Estimate, job: list[str]) -> str:
    """Name a folder after the job. The same job gets the same folder, so that --resume finds its checkpoints."""
    model = str(_model_to_load(plan.shape.name))
    words = [model, *_configs_words(plan), plan.layout.config_name, *_trainer_flags(plan.setup), *job]
    if plan.shape.config_json:
        model = "model"
        words.append(plan.shape.config_json)
    digest = hashlib.sha256(ascii(words).encode()).hexdigest()[:6]
    return f"runs/{Path(model).name}-{plan.setup.method}-{digest}"


def _time_limit(plan: Estimate) -> str:
    """Return a limit for `sbatch --time` that lies above the slow end of the estimate's range."""
    if plan.speed is None or plan.hours is None:
        return "YOUR_TIME"
    _, slowest = plan.speed.range_of(plan.hours)
    return f"{math.ceil(1.1 * slowest) + SPARE_HOURS}:00:00"


def obstacle(plan: Estimate) -> str | None:
    """Return why this plan gets no launch, or None. The trainers might refuse it, or might run something else."""
    setup, layout = plan.setup, plan.layout
    if plan.shape.bare:
        return "a run needs a real model, and this plan has only a size"
    if plan.refusal:
        return plan.refusal
    if plan.no_launch:
        return plan.no_launch
    if setup.objective != "sft":
        topic = "preference tuning" if setup.objective == "dpo" else "reinforcement learning"
        return f"labkit has no trainer for {setup.objective.upper()}: start from train_{setup.objective}.py, in the lab on {topic}"
    if _model_to_load(plan.shape.name) is None:
        return f"{plan.shape.name} describes a model, and a run needs its weights: name its Hub id, or its whole folder"
    if layout.engine == "fsdp1":
        return "labkit writes configs for FSDP2, which replaces FSDP1"
    if layout.is_hybrid and layout.shards == 1:
        return "with --shard-size 1, every GPU holds the whole model, so nothing is sharded: use ddp"
    separate_experts = plan.shape.experts and setup.expert_layout == "separate"
    if setup.loss == "full" or setup.ends_in_root or separate_experts:
        return "labkit.sft always fuses the loss and the experts, and wraps as accelerate does"
    if setup.fused_kernels:
        return "labkit's trainers run transformers' own layers, which are not fused"
    if setup.selective == "products" or (setup.selective != "none" and layout.ep_size > 1):
        return "the only selective checkpointing that labkit launches is labkit.sft's, which keeps attention's output"
    if target := adapters.target_beyond_linear_layers(plan.shape, setup):
        return f"labkit.sft's --lora-targets are linear layers, and {target} names experts or a router: use moe-lora"
    if plan.is_too_long:
        return f"the model was made for up to {plan.shape.traits.context:,} tokens: lower --seq-len"
    if setup.seq_len < 2:
        return "a sequence of one token has no next token to predict: raise --seq-len"
    if plan.is_too_large:
        return "this plan does not fit in memory"
    if _steps(setup) > MOST_STEPS:
        return f"the job has {_steps(setup):,} steps, and the trainers take at most {MOST_STEPS:,}: raise --grad-accum"
    return None


def config_options(plan: Estimate) -> dict[str, Any]:
    """Return the options of `configs.write` and `labkit configs` for this plan. Defaults are left out."""
    options: dict[str, Any] = {"processes": plan.layout.world_size, "device": "cuda"}
    if plan.layout.nodes > 1:
        options["nodes"] = plan.layout.nodes
    if plan.layout.tp_size > 1:
        options["tp_size"] = plan.layout.tp_size
    if plan.setup.precision == "fp16":
        options["precision"] = "fp16"
    if plan.setup.strategy == "hsdp" and plan.layout.tp_size == 1:
        options["shard_size"] = plan.layout.shards
    if not plan.setup.reshard and plan.layout.tp_size == 1:
        options["reshard"] = False
    if plan.layout.offload:
        options["offload"] = True
    return options


def _configs_words(plan: Estimate) -> list[str]:
    words = ["labkit", "configs", "configs"]
    for name, value in config_options(plan).items():
        words += as_flag(name, value)
    return words


def launch_words(plan: Estimate, folder: str = "configs", time_limit: str = "") -> list[str]:
    """Return the launch command for a plan that has no `obstacle`. `folder` holds the configs."""
    layout = plan.layout
    config = f"{folder}/{layout.config_name}.yaml"
    if layout.nodes > 1:
        launcher = ["sbatch", f"--time={time_limit or _time_limit(plan)}", f"{folder}/train.sbatch", config]
    else:
        launcher = ["accelerate", "launch", "--config_file", config]
    trainer = "labkit.expert_sft" if layout.ep_size > 1 else "labkit.sft"
    if layout.nodes == 1 or trainer != "labkit.sft":  # train.sbatch runs labkit.sft by default
        launcher += ["-m", trainer]
    return [*launcher, "--model", str(_model_to_load(plan.shape.name)), *_trainer_flags(plan.setup)]


def _model_to_load(name: str) -> str | None:
    """Return a Hub id, a tiny model's name, or a folder with weights. Return None for a config's file with no weights."""
    if name == sources.UNNAMED:
        return MODEL_PLACEHOLDER
    path = Path(name).expanduser()
    if not path.exists():
        return sources.hub_id(name)
    folder = path.parent if path.name == "config.json" else path
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return str(folder.resolve()) if has_weights and (folder / "config.json").is_file() else None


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
    unless_default += ["checkpointing", "packing"]

    words += as_flag("batch", setup.batch) + as_flag("max_length", setup.seq_len)
    defaults = Setup()
    for name in unless_default:
        if getattr(setup, name) != getattr(defaults, name):
            words += as_flag(name, getattr(setup, name))
    if setup.selective == "attention":
        words += ["--activation-checkpointing-kwargs", '{"selective": true}']  # TRL's own setting
    return words
