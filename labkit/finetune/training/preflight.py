"""Refuse a run that would fail or mislead, before its ranks join and before its model loads."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import psutil

from labkit import machine, planner, rules
from labkit.configs import deepspeed_trainer, doctor, layouts, reading
from labkit.errors import UserError
from labkit.finetune.models import loading
from labkit.finetune.training import settings
from labkit.finetune.training.config import RunConfig
from labkit.kernel_support import Capability, KernelChoice
from labkit.ranks import launcher


def require_possible(config: RunConfig, card: Capability = None) -> None:
    """By the rules that the planner and the doctor ask too. Imports no torch."""
    job = rules.Job(
        layout=config.layout,
        in_expert_loop=config.experts is not None,
        method=config.method,
        optimizer=config.optimizer,
        precision=config.precision,
        seq_len=config.seq_len,
        model=loading.traits_of(config.model),
        card=card,
    )
    rules.require(job)
    is_packed = config.method == "qlora" or (job.model and job.model.packed_as)
    if (is_packed or config.optimizer == "adamw-8bit") and not machine.is_installed("bitsandbytes"):
        raise UserError("4-bit weights and 8-bit AdamW need bitsandbytes, which is not installed.")
    if config.layout.uses_deepspeed and not machine.is_installed("deepspeed"):
        raise UserError("This config needs DeepSpeed, which is not installed and runs only on Linux: use fsdp2.yaml.")


def require_deepspeed_agrees(config: RunConfig, steps: int | None) -> None:
    """With the run's options. Those that are still open are not compared. Imports no torch."""
    if not config.layout.uses_deepspeed:
        return
    run = {name: value for name, value in settings.EXPERT_DEFAULTS.items() if name != "lr_scheduler_type"}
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
    """Run the doctor on the files that launched us."""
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
    # The launcher's command line outranks the file, and the rules and the DeepSpeed file have been asked already.
    own = [found for found in findings if found.file == str(path) and found.kind != "run"]
    _raise_first([found for found in own if found.key.rpartition(".")[2] not in flags])

    in_file, _ = reading.read(path)
    asked = flags.get("num_processes") or in_file.get("num_processes")
    if asked and int(asked) != config.layout.world_size:
        raise UserError(f"{path} asks for {asked} processes, and {config.layout.world_size} started.")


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
    """An estimate must not stop a run that may fit. Its rows may be shorter than --max-length, for one."""
    if not machine.card_count() or not launcher.is_main_process():
        return
    options: dict[str, Any] = {
        "gpu": machine.card_size(),
        "host_memory": f"{psutil.virtual_memory().total / 1e9:.1f}GB",
    }
    for name in ("method", "lora_rank", "lora_targets", "batch", "seq_len", "grad_accum", "checkpointing", "packing"):
        options[name] = getattr(config, name)
    options["optimizer"] = "adamw-fused" if config.experts else config.optimizer
    options["precision"] = config.precision
    if config.experts:
        options["precision"] = KernelChoice(config.experts, str(config.precision)).planned_as
    try:
        plan = planner.plan(config.model, layout=config.layout, **options)
    except UserError:
        return
    if not plan.fits:
        print(f"Warning, for rows of full length: {planner.verdict(plan)}", file=sys.stderr, flush=True)
