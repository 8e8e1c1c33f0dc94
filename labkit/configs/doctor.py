"""Examine launch configs, ours or anyone's. It reads files and does arithmetic, and contacts nothing named in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit import noise, planner, rules
from labkit.configs import accelerate_rules, deepspeed_rules, deepspeed_trainer, layouts, reading
from labkit.configs.reading import Finding, Report, is_on, section
from labkit.errors import UserError
from labkit.kernel_support import Capability, has_bf16
from labkit.layout import Layout
from labkit.planner import cards, meta, setups

_ACCELERATE_KEYS = {
    "distributed_type",
    "compute_environment",
    "num_processes",
    "num_machines",
    "fsdp_config",
    "deepspeed_config",
}


def examine_all(paths: Sequence[Path], **options: Any) -> list[Finding]:
    """Return each finding once, although a DeepSpeed file is examined again with the YAML file that names it."""
    findings = [finding for path in paths for finding in examine(path, beside=paths, **options)]
    return list(dict.fromkeys(findings))


def examine(
    path: Path,
    *,
    model: Any = None,
    beside: Sequence[Path] = (),
    quant_storage: str | None = None,
    card: Capability = None,
    **run: Any,
) -> list[Finding]:
    """Return what is wrong in an accelerate or a DeepSpeed config.

    `run` holds what the file does not say: the planner's options, and the trainer's, such as `learning_rate`.
    `beside` lists the other files that the user named. `card` is the SM version of a `gpu` that is only a size.
    """
    noise.hush()
    config, report = reading.read(path)
    world_size = run.pop("gpus", None)
    layout: Layout | None = None
    deepspeed: dict[str, Any] = {}
    if _is_deepspeed_file(path, config):
        deepspeed = config
        deepspeed_rules.check(config, report, world_size)
        deepspeed_trainer.check_against_run(config, report, world_size, run)
        layout = layouts.of_deepspeed(config, world_size or 1)
    elif accelerate_rules.check(config, report):
        world_size = world_size or config.get("num_processes")
        if config["distributed_type"] == "DEEPSPEED":
            deepspeed = _follow_deepspeed(path, config, report, beside, world_size, run)
        if config["distributed_type"] == "FSDP":
            _check_fsdp_against_run(section(config, "fsdp_config"), report, model, run.get("checkpointing"))
        layout = _accelerate_layout(config, deepspeed, world_size, report)
    if layout is None:
        return report.findings

    if quant_storage:
        _check_quant_storage(quant_storage, layout, report)
    card = cards.capability_of(run.get("gpu")) or card
    run.setdefault("precision", _precision(config, deepspeed, card))
    _check_rules(layout, model, card, run, report)
    if layout.cp_size > 1:
        _check_context_parallelism(config, layout, model, report)
    can_run = not any(finding.level == "error" and finding.stops_labkit for finding in report.findings)
    if can_run and world_size and model is not None and run.get("gpu") and run["precision"] != "fp8":
        plan_options = {name: value for name, value in run.items() if name in setups.OPTIONS}
        _check_memory(planner.plan(model, layout=layout, **plan_options), report)
    return report.findings


def _precision(config: dict[str, Any], deepspeed: dict[str, Any], card: Capability) -> str:
    of_card = "fp16" if card and not has_bf16(card) else "mixed"
    asked = config.get("mixed_precision")
    return layouts.precision_of(None if asked is None else str(asked).lower(), deepspeed, of_card)


def _check_rules(layout: Layout, model: Any, card: Capability, run: dict[str, Any], report: Report) -> None:
    job = rules.Job(
        layout=layout,
        method=run.get("method", "full"),
        optimizer=run.get("optimizer"),
        precision=run["precision"],
        model=None if model is None else planner.load_shape(model).traits,
        card=card,
    )
    if reason := rules.why_not(job):
        problem = f"It cannot run, because {reason.cause}."
        report.error("(run)", problem, "labkit's trainers refuse it.", f"{reason.remedy}.", kind="run")
    elif reason := rules.why_no_launch(job):
        # If labkit never launches this layout, the file is meant for another trainer, and so is not wrong.
        tell = report.warning if rules.why_no_launch(rules.Job(layout=layout)) else report.error
        consequence = "labkit.sft refuses it, though a script of your own can use it."
        tell("(run)", f"{reason.cause}.", consequence, f"{reason.remedy}.", kind="run")


def _check_context_parallelism(config: dict[str, Any], layout: Layout, model: Any, report: Report) -> None:
    key = "parallelism_config"
    if str(config.get("gpu_ids")).startswith("-1") or is_on(config.get("use_cpu")):
        report.error(
            key,
            "PyTorch's context parallelism needs GPUs, and this config has none.",
            "The first step fails.",
            "on CPUs, use train_context.py, from the lab on context parallelism.",
        )
    heads = planner.load_shape(model).traits.heads if model is not None else None
    ranks = layout.tp_size * layout.cp_size
    if heads and reading.mesh_sizes(config).get("sp", 1) > 1 and heads % ranks:
        report.error(
            key,
            f"Ulysses splits the attention heads among the ranks, and {ranks} ranks do not divide {heads} heads.",
            "The launch fails.",
            "lower sp_size.",
        )


def _is_deepspeed_file(path: Path, config: dict[str, Any]) -> bool:
    if config.keys() & _ACCELERATE_KEYS:
        return False
    return path.suffix.lower() == ".json" or "zero_optimization" in config


def _accelerate_layout(
    config: dict[str, Any], deepspeed: dict[str, Any], world_size: int | None, report: Report
) -> Layout | None:
    try:
        return layouts.of_accelerate(config, deepspeed, world_size or math.prod(reading.mesh_sizes(config).values()))
    except UserError as error:
        if any(finding.key == "parallelism_config" and finding.level == "error" for finding in report.findings):
            return None  # an earlier finding names the cause
        report.error(
            "parallelism_config",
            str(error),
            "labkit makes no plan for this file, and its trainers refuse it.",
            "make its sizes multiply to the number of ranks.",
        )
        return None


def _check_quant_storage(storage: str, layout: Layout, report: Report) -> None:
    """Check how a script of the user's own stores 4-bit weights. labkit.sft chooses a safe type itself."""
    fix = "store the codes as uint8, each in a plain nn.Parameter, as labkit.sft and the lab on QLoRA do."
    if layout.engine == "fsdp2" and storage == "uint8":
        problem = "accelerate does not shard bitsandbytes' own uint8 parameters."
        consequence = "The quantized weights silently stay whole on every rank."
    elif layout.engine == "fsdp2":
        problem = f"Some 4-bit codes read as NaN in {storage}, and on a GPU FSDP2 rewrites them."
        consequence = "The run silently trains on a damaged base model."
    elif layout.shards_weights and storage == "uint8":
        problem = f"{layout.name} shards only floating-point tensors."
        consequence = "The run fails."
        fix = "store the codes in the type of the other weights, such as bfloat16."
    else:
        return
    report.error("--quant-storage", problem, consequence, fix, stops_labkit=False)


def _check_memory(plan: planner.Plan, report: Report) -> None:
    if plan.fits:
        return
    change = planner.cheapest_change(plan)
    remedy = change[0] if change else "use a larger card"
    if plan.is_uncertain:
        sizes = f"{plan.least_bytes / 1e9:,.1f} to {plan.needed_bytes / 1e9:,.1f} GB"
        problem = f"It is uncertain whether {plan.shape.name} fits: it needs from {sizes} on each {plan.setup.gpu}."
        fix = f"{remedy}, or run the trial that `{plan.command}` prints."
        report.warning("(memory)", problem, "The run may run out of memory.", fix, kind="memory")
        return
    problem = f"{plan.shape.name} needs {plan.needed_bytes / 1e9:,.1f} GB on each {plan.setup.gpu}."
    if plan.fits_host is False:
        problem = f"{plan.shape.name} needs {plan.host_needed_bytes / 1e9:,.1f} GB of host memory on a node."
        remedy = change[0] if change else "use a larger machine"
    report.error(
        "(memory)",
        problem,
        "The run would run out of memory.",
        f"{remedy}; see `{plan.command}`.",
        kind="memory",
        stops_labkit=False,
    )


def _follow_deepspeed(
    path: Path,
    config: dict[str, Any],
    report: Report,
    beside: Sequence[Path],
    world_size: int | None,
    run: dict[str, Any],
) -> dict[str, Any]:
    """Examine the DeepSpeed file that this config names, and return the DeepSpeed config that is in effect."""
    settings = section(config, "deepspeed_config")
    given = settings.get("deepspeed_config_file")
    if not given:
        deepspeed = layouts.deepspeed_from_section(settings)
        deepspeed_trainer.check_against_run(deepspeed, report, world_size, run)
        return deepspeed

    key = "deepspeed_config.deepspeed_config_file"
    named = Path(given if isinstance(given, str) else reading.brief(given))
    places = [named, path.parent / named, path.parent / named.name]
    places += [other for other in beside if other.name == named.name]
    found = next(filter(Path.is_file, places), None)
    if found is None:
        report.error(
            key, f"{named} does not exist.", "The launch fails.", "give its path from the folder in which you launch."
        )
        return layouts.deepspeed_from_section(settings)
    if found != named:
        report.warning(
            key,
            f"{named} is not found from this folder; {found} was examined.",
            "A launch from here fails.",
            "give its whole path.",
        )
    deepspeed, its_report = reading.read(found)
    deepspeed_rules.check(deepspeed, its_report, world_size)
    deepspeed_trainer.check_against_run(deepspeed, its_report, world_size, run)
    report.findings += its_report.findings
    return deepspeed


def _check_fsdp_against_run(fsdp: dict[str, Any], report: Report, model: Any, checkpointing: bool | None) -> None:
    """Check FSDP's settings. `checkpointing` says whether the trainer's own is on, and is None if that is unknown."""
    if is_on(fsdp.get("fsdp_activation_checkpointing")) and checkpointing is not False:
        tell = report.error if checkpointing else report.warning
        tell(
            "fsdp_config.fsdp_activation_checkpointing",
            "Checkpointing is on twice if the trainer's is on too, as TRL's is by default.",
            "The trainer then refuses to start.",
            "turn one of them off.",
        )
    if model is not None and str(fsdp.get("fsdp_cpu_ram_efficient_loading")).lower() == "false":
        report.warning(
            "fsdp_config.fsdp_cpu_ram_efficient_loading",
            "It is off.",
            "Every rank loads the whole model into the host's memory, and the plan counts only one copy.",
            "set it to true.",
        )
    named = fsdp.get("fsdp_transformer_layer_cls_to_wrap")
    if model is not None and named:
        names = named.split(",") if isinstance(named, str) else [reading.brief(named)]
        _check_layer_classes(names, model, report)


def _check_layer_classes(names: list[str], model: Any, report: Report) -> None:
    shape = planner.load_shape(model)
    if shape.bare or names == [shape.layer_class]:
        return
    import torch

    with torch.device("meta"):
        classes = {type(module).__name__ for module in meta.build(planner.config_of(model), shape.name).modules()}
    for name in names:
        if name not in classes:
            report.error(
                "fsdp_config.fsdp_transformer_layer_cls_to_wrap",
                f"{shape.name} has no layer of class {name!r}.",
                "Wrapping fails once the model has loaded.",
                f"write {shape.layer_class}, or delete the key.",
            )
