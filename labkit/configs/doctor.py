"""Examine launch configs, ours or anyone's. It reads files and does arithmetic, and contacts nothing named in them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit import noise, planner
from labkit.configs import accelerate_rules, deepspeed_rules, findings
from labkit.configs.accelerate_keys import section
from labkit.configs.accelerate_rules import on
from labkit.configs.findings import Finding, Report

_ACCELERATE_KEYS = {
    "distributed_type",
    "compute_environment",
    "num_processes",
    "num_machines",
    "fsdp_config",
    "deepspeed_config",
}


def examine(
    path: Path, *, model: Any = None, beside: Sequence[Path] = (), quant_storage: str | None = None, **run: Any
) -> list[Finding]:
    """`beside` are other files that the user named. `run` holds the planner's options for what the files do not say."""
    noise.hush()
    config, report = findings.read(path)
    if not config.keys() & _ACCELERATE_KEYS and (path.suffix.lower() == ".json" or "zero_optimization" in config):
        deepspeed_rules.check(config, report, run.get("gpus"))
        layout = _deepspeed_layout(config) | {"gpus": run.get("gpus")}
    elif not accelerate_rules.check(config, report):
        return report.findings
    elif config["distributed_type"] == "DEEPSPEED":
        layout = _follow_deepspeed(path, config, report, beside)
    elif config["distributed_type"] == "FSDP":
        layout = _fsdp_layout(config, report, model, run.get("checkpointing"))
    else:
        layout = {"strategy": "ddp", "gpus": config.get("num_processes")}
    if quant_storage == "uint8" and layout["strategy"] in ("fsdp1", "fsdp2", "hsdp", "zero3"):
        outcome = (
            "The quantized weights silently stay whole on every rank."
            if layout["strategy"] in ("fsdp2", "hsdp")
            else "The run fails."
        )
        report.error(
            "--quant-storage",
            f"{layout['strategy']} shards only floating-point tensors.",
            outcome,
            "store them as bfloat16.",
            stops_labkit=False,
        )
    if (
        model is not None
        and run.get("gpu")
        and layout["gpus"]
        and not any(f.level == "error" and f.stops_labkit for f in report.findings)
    ):
        plan = planner.plan(model, **layout | run)
        if not plan.fits:
            change = planner.cheapest_change(plan)
            problem = f"{plan.shape.name} needs {plan.needed_bytes / 1e9:,.1f} GB on each {run['gpu']}."
            report.error(
                "(memory)",
                problem,
                "The run would run out of memory.",
                f"{change[0] if change else 'use a larger card'}; see `{plan.command}`.",
                stops_labkit=False,
            )
    return report.findings


def _deepspeed_layout(config: dict[str, Any]) -> dict[str, Any]:
    stage = deepspeed_rules.stage_of(config)
    offload = deepspeed_rules.part(config, "zero_optimization", "offload_optimizer", "device") in ("cpu", "nvme")
    return {"strategy": f"zero{stage}" if stage else "ddp", "offload": offload and stage > 0}


def _follow_deepspeed(path: Path, config: dict[str, Any], report: Report, beside: Sequence[Path]) -> dict[str, Any]:
    settings, key = section(config, "deepspeed_config"), "deepspeed_config.deepspeed_config_file"
    found = {
        "zero_optimization": {
            "stage": settings.get("zero_stage", 2),
            "offload_optimizer": {"device": settings.get("offload_optimizer_device")},
        }
    }
    if named := settings.get("deepspeed_config_file"):
        named = Path(findings.brief(named) if not isinstance(named, str) else named)
        places = [
            named,
            path.parent / named,
            path.parent / named.name,
            *(other for other in beside if other.name == named.name),
        ]
        if (place := next((place for place in places if place.is_file()), None)) is None:
            report.error(
                key,
                f"{named} does not exist.",
                "The launch fails.",
                "give its path from the folder in which you launch.",
            )
        else:
            if place is not named:
                report.warning(
                    key,
                    f"{named} is not found from this folder; {place} was examined.",
                    "A launch from here fails.",
                    "give its whole path.",
                )
            found, inner = findings.read(place)
            deepspeed_rules.check(found, inner, config.get("num_processes"))
            report.findings += inner.findings
    return _deepspeed_layout(found) | {"gpus": config.get("num_processes")}


def _fsdp_layout(config: dict[str, Any], report: Report, model: Any, checkpointing: bool | None) -> dict[str, Any]:
    fsdp, mesh = section(config, "fsdp_config"), section(config, "parallelism_config")
    if on(fsdp.get("fsdp_activation_checkpointing")) and checkpointing is not False:
        tell = report.error if checkpointing else report.warning
        key, problem = (
            "fsdp_config.fsdp_activation_checkpointing",
            "Checkpointing is on twice if the trainer's is on too, as TRL's is by default.",
        )
        tell(key, problem, "The trainer then refuses to start.", "turn one of them off.")
    if model is not None and (named := fsdp.get("fsdp_transformer_layer_cls_to_wrap")):
        _layer_classes(str(named).split(",") if isinstance(named, str) else [findings.brief(named)], model, report)
    layout = {
        "strategy": f"fsdp{fsdp.get('fsdp_version', 1)}",
        "gpus": config.get("num_processes"),
        "offload": on(fsdp.get("fsdp_offload_params")),
    }
    layout["reshard"] = not {
        str(fsdp.get(f"fsdp_{key}")).upper() for key in ("reshard_after_forward", "sharding_strategy")
    } & {"FALSE", "SHARD_GRAD_OP", "2"}
    if str(mesh.get("parallelism_config_dp_replicate_size", 1)) != "1":
        layout |= {"strategy": "hsdp", "shard_size": int(mesh.get("parallelism_config_dp_shard_size", 1))}
    return layout


def _layer_classes(names: list[str], model: Any, report: Report) -> None:
    shape = planner.load_shape(model)
    if shape.bare or names == [shape.layer_class]:
        return
    import torch

    from labkit.planner import meta

    with torch.device("meta"):
        classes = {type(module).__name__ for module in meta.build(planner.config_of(model), shape.name).modules()}
    for name in (name for name in names if name not in classes):
        key = "fsdp_config.fsdp_transformer_layer_cls_to_wrap"
        report.error(
            key,
            f"{shape.name} has no layer of class {name!r}.",
            "Wrapping fails once the model has loaded.",
            f"write {shape.layer_class}, or delete the key.",
        )
