"""Examine launch configs, ours or anyone's. It reads files and does arithmetic, and contacts nothing named in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit import noise, planner
from labkit.configs import accelerate_rules, deepspeed_rules, layouts, reading
from labkit.configs.reading import Finding, Report, is_on, section
from labkit.errors import UserError
from labkit.layout import Layout
from labkit.planner import meta

_ACCELERATE_KEYS = {
    "distributed_type",
    "compute_environment",
    "num_processes",
    "num_machines",
    "fsdp_config",
    "deepspeed_config",
}


def examine_all(paths: Sequence[Path], **options: Any) -> list[Finding]:
    """Each finding once, though a DeepSpeed file is examined both on its own and with the YAML file that names it."""
    findings = [finding for path in paths for finding in examine(path, beside=paths, **options)]
    return list(dict.fromkeys(findings))


def examine(
    path: Path,
    *,
    model: Any = None,
    beside: Sequence[Path] = (),
    quant_storage: str | None = None,
    **plan_options: Any,
) -> list[Finding]:
    """`beside` are other files that the user named. `plan_options` are the planner's, for what the files do not say."""
    noise.hush()
    config, report = reading.read(path)
    world_size = plan_options.pop("gpus", None)
    layout: Layout | None = None
    if _is_deepspeed_file(path, config):
        deepspeed_rules.check(config, report, world_size)
        layout = layouts.of_deepspeed(config, world_size or 1)
    elif accelerate_rules.check(config, report):
        world_size = world_size or config.get("num_processes")
        deepspeed = {}
        if config["distributed_type"] == "DEEPSPEED":
            deepspeed = _follow_deepspeed(path, config, report, beside)
        if config["distributed_type"] == "FSDP":
            _check_fsdp_against_run(section(config, "fsdp_config"), report, model, plan_options.get("checkpointing"))
        layout = _accelerate_layout(config, deepspeed, world_size, report)

    if layout is not None:
        if quant_storage == "uint8":
            _check_uint8_storage(layout, report)
        can_run = not any(finding.level == "error" and finding.stops_labkit for finding in report.findings)
        if can_run and world_size and model is not None and plan_options.get("gpu"):
            _check_memory(planner.plan(model, layout=layout, **plan_options), report)
    return report.findings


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
        report.error(
            "parallelism_config",
            str(error),
            "labkit makes no plan for this file, and its trainers refuse it.",
            "make dp_replicate_size x dp_shard_size the number of ranks, and every other size 1.",
        )
        return None


def _check_uint8_storage(layout: Layout, report: Report) -> None:
    if not layout.shards_weights:
        return
    if layout.engine == "fsdp2":
        consequence = "The quantized weights silently stay whole on every rank."
    else:
        consequence = "The run fails."
    problem = f"{layout.name} shards only floating-point tensors."
    report.error("--quant-storage", problem, consequence, "store them as bfloat16.", stops_labkit=False)


def _check_memory(plan: planner.Plan, report: Report) -> None:
    if plan.fits:
        return
    change = planner.cheapest_change(plan)
    remedy = change[0] if change else "use a larger card"
    report.error(
        "(memory)",
        f"{plan.shape.name} needs {plan.needed_bytes / 1e9:,.1f} GB on each {plan.setup.gpu}.",
        "The run would run out of memory.",
        f"{remedy}; see `{plan.command}`.",
        stops_labkit=False,
    )


def _follow_deepspeed(path: Path, config: dict[str, Any], report: Report, beside: Sequence[Path]) -> dict[str, Any]:
    """Examine the DeepSpeed file that this config names, and return the DeepSpeed config that is in effect."""
    settings = section(config, "deepspeed_config")
    given = settings.get("deepspeed_config_file")
    if not given:
        return layouts.deepspeed_from_section(settings)

    key = "deepspeed_config.deepspeed_config_file"
    named = Path(given if isinstance(given, str) else reading.brief(given))
    places = [named, path.parent / named, path.parent / named.name]
    places += [other for other in beside if other.name == named.name]
    found = next((place for place in places if place.is_file()), None)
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
    deepspeed_rules.check(deepspeed, its_report, config.get("num_processes"))
    report.findings += its_report.findings
    return deepspeed


def _check_fsdp_against_run(fsdp: dict[str, Any], report: Report, model: Any, checkpointing: bool | None) -> None:
    """`checkpointing` is the trainer's own; None if the user has not said."""
    if is_on(fsdp.get("fsdp_activation_checkpointing")) and checkpointing is not False:
        tell = report.error if checkpointing else report.warning
        tell(
            "fsdp_config.fsdp_activation_checkpointing",
            "Checkpointing is on twice if the trainer's is on too, as TRL's is by default.",
            "The trainer then refuses to start.",
            "turn one of them off.",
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
