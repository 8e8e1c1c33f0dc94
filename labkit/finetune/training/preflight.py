"""Refuse a run that would fail or mislead, before its ranks join and before its model loads."""

from __future__ import annotations

import sys
from pathlib import Path

import psutil

from labkit import machine, planner, rules
from labkit.configs import deepspeed_trainer, doctor, layouts, reading
from labkit.errors import UserError
from labkit.finetune.models import loading
from labkit.finetune.training import settings
from labkit.finetune.training.config import RunConfig
from labkit.kernel_support import Capability
from labkit.ranks import launcher


def require_possible(config: RunConfig, card: Capability = None) -> None:
    """Refuse a run that breaks one of `rules`, or that needs a missing library. Imports no torch."""
    job = config.as_job(model=loading.traits_of(config.model), card=card)
    rules.require(job)
    is_packed = config.method == "qlora" or (job.model and job.model.packed_as)
    if (is_packed or config.optimizer == "adamw-8bit") and not machine.is_installed("bitsandbytes"):
        raise UserError("4-bit weights and 8-bit AdamW need bitsandbytes, which is not installed.")
    if config.layout.uses_deepspeed and not machine.is_installed("deepspeed"):
        raise UserError("This config needs DeepSpeed, which is not installed and runs only on Linux: use fsdp2.yaml.")


def require_deepspeed_agrees(config: RunConfig, steps: int | None) -> None:
    """Refuse a DeepSpeed file that contradicts the run's options. Options that are still None are not compared."""
    if not config.layout.uses_deepspeed:
        return
    run = {name: value for name, value in settings.OPTIMIZER_DEFAULTS.items() if name != "lr_scheduler_type"}
    run |= config.settings
    run |= {"batch": config.batch, "grad_accum": config.grad_accum}
    if config.optimizer != "adamw":  # the default, which a file's own optimizer may replace
        run["optimizer"] = config.optimizer
    run |= {"learning_rate": config.peak_learning_rate, "warmup_steps": config.warmup_steps}
    run |= {"max_steps": steps, "precision": config.precision}
    known = {name: value for name, value in run.items() if value is not None}

    report = reading.Report(str(layouts.deepspeed_file_of_this_launch() or "deepspeed_config"))
    deepspeed_trainer.check_against_run(layouts.deepspeed_of_this_launch(), report, config.layout.world_size, known)
    _raise_first(report.findings)


def check_launch_files(config: RunConfig, *, asked_for_checkpointing: bool) -> None:
    """Run the doctor on the config files that launched this run."""
    if config.layout.uses_deepspeed and (deepspeed_file := layouts.deepspeed_file_of_this_launch()):
        _raise_first(doctor.examine(deepspeed_file, gpus=config.layout.world_size))

    flags = launcher.accelerate_options()
    path = Path(flags.get("config_file", ""))
    if not path.is_file():
        return
    findings = doctor.examine(
        path,
        model=config.model if _can_be_planned(config.model) else None,
        method=config.method,
        checkpointing=asked_for_checkpointing,
    )
    # Leave out what has been checked already (the rules and the DeepSpeed file), and keys that a flag overrides.
    own = [found for found in findings if found.file == str(path) and found.kind != "run"]
    _raise_first([found for found in own if found.key.rpartition(".")[2] not in flags])

    in_file, _ = reading.read(path)
    asked = flags.get("num_processes") or in_file.get("num_processes")
    if asked and int(asked) != config.layout.world_size:
        raise UserError(f"{path} asks for {asked} processes, but {config.layout.world_size} started.")


def _raise_first(findings: list[reading.Finding]) -> None:
    for finding in findings:
        if finding.level == "error" and finding.stops_labkit:
            raise UserError(str(finding))


def _can_be_planned(model: str) -> bool:
    try:
        planner.load_shape(model)
    except UserError:
        return False  # loading it will give the better message
    return True


def warn_if_too_large(config: RunConfig) -> None:
    """Warn if the plan does not fit the card. The run goes on, since its rows may be shorter than --max-length."""
    if not machine.card_count() or not launcher.is_main_process():
        return
    host_memory = f"{psutil.virtual_memory().total / 1e9:.1f}GB"
    try:
        plan = planner.plan(config.model, gpu=machine.card_size(), host_memory=host_memory, **config.plan_options())
    except UserError:
        return
    if not plan.fits:
        print(f"Warning, for rows of full length: {planner.verdict(plan)}", file=sys.stderr, flush=True)
