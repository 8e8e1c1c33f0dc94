"""Check the keys and the values of an accelerate config against the installed accelerate's own definitions."""

from __future__ import annotations

import dataclasses
import functools
import typing
from typing import Any

from labkit.configs.reading import Report, brief, section
from labkit.errors import did_you_mean

RAISES = "The launch fails."
IGNORED = "accelerate silently ignores it."
SECTIONS = {"fsdp_config": "FSDP", "deepspeed_config": "DEEPSPEED"}
# accelerate refuses these beside a DeepSpeed file (DeepSpeedPlugin._deepspeed_config_checks).
OWNED_BY_JSON = [
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
    "offload_param_nvme_path",
    "offload_optimizer_nvme_path",
    "zero3_save_16bit_model",
    "mixed_precision",
]


@functools.cache
def _launcher_options() -> dict[str, Any]:
    """Private API: argparse has no public list of its options."""
    from accelerate.commands.launch import launch_command_parser

    return {action.dest: action for action in launch_command_parser()._actions}


def _choices(key: str) -> list[str] | None:
    from accelerate.utils import DistributedType, constants

    switch = ["true", "false"]
    known = {
        "distributed_type": [kind.value for kind in DistributedType],
        "mixed_precision": _launcher_options()["mixed_precision"].choices,
        "compute_environment": ["LOCAL_MACHINE", "AMAZON_SAGEMAKER"],
        "fsdp_version": ["1", "2"],
        "fsdp_auto_wrap_policy": constants.FSDP_AUTO_WRAP_POLICY,
        "fsdp_backward_prefetch": constants.FSDP_BACKWARD_PREFETCH,
        "fsdp_state_dict_type": constants.FSDP_STATE_DICT_TYPE,
        "fsdp_sharding_strategy": [*constants.FSDP_SHARDING_STRATEGY, *"12345"],
        "fsdp_reshard_after_forward": [*switch, *constants.FSDP_SHARDING_STRATEGY, *"12345"],
        "zero_stage": list("0123"),
        "offload_optimizer_device": ["none", "cpu", "nvme"],
        "offload_param_device": ["none", "cpu", "nvme"],
        "deepspeed_multinode_launcher": constants.DEEPSPEED_MULTINODE_LAUNCHERS,
    }
    if key in known:
        return known[key]
    default = getattr(_launcher_options().get(key), "default", None)
    if key.startswith("zero3_") or (key.startswith("fsdp_") and default in switch):
        return switch
    return None


def check(config: dict[str, Any], report: Report) -> bool:
    """Report unknown keys and bad values. Return whether the config is sound enough for further checks."""
    before = len(report.findings)
    _check_top_level(config, report)
    for name in (*SECTIONS, "parallelism_config"):
        _check_section(config, name, report)
    return not any(finding.level == "error" for finding in report.findings[before:])


def _check_choice(path: str, value: Any, report: Report) -> None:
    key = path.rpartition(".")[2]
    choices = _choices(key)
    if value is None or choices is None:
        return
    if key == "distributed_type" and value is False:
        return  # YAML reads a bare NO as false, which accelerate accepts here
    text = brief(value).strip('"')
    case_matters = key in ("distributed_type", "fsdp_state_dict_type")
    if text in choices or (not case_matters and text.lower() in map(str.lower, choices)):
        return
    if value is False and "no" in choices:
        fix = "write 'no' in quotes: YAML reads a bare no as false."
    else:
        suggestion = did_you_mean(text.upper(), choices) or did_you_mean(text, choices)
        fix = f"use one of {', '.join(choices)}{suggestion}."
    report.error(path, f"{brief(value)} is not one of its values.", RAISES, fix)


def _check_top_level(config: dict[str, Any], report: Report) -> None:
    from accelerate.commands.config.config_args import ClusterConfig

    fields = {field.name: field.type for field in dataclasses.fields(ClusterConfig)}
    for key, value in config.items():
        types = typing.get_args(fields.get(key)) or (fields.get(key),)
        if key not in fields and key not in ("fp16", "dynamo_backend"):  # two old keys that it still converts
            report.error(key, "accelerate has no such key here.", RAISES, _fix_for_unknown(key, list(fields)))
        elif value is None:
            continue
        elif int in types and not _is_valid_count(key, value):
            report.error(
                key, f"{brief(value)} is not a positive whole number.", RAISES, "write a number, without quotes."
            )
        elif dict in types and not isinstance(value, dict):
            report.error(key, "It must be a section of indented keys.", RAISES, "indent its keys under it.")
        else:
            _check_choice(key, value, report)
    if config.get("distributed_type") is None:
        report.error("distributed_type", "It is missing.", RAISES, "add it: MULTI_GPU, FSDP or DEEPSPEED.")


def _fix_for_unknown(key: str, known: list[str]) -> str:
    if key in _launcher_options():
        if key.startswith("fsdp_"):
            return "indent it under fsdp_config."
        if key in OWNED_BY_JSON or key.startswith(("zero", "deepspeed_")):
            return "indent it under deepspeed_config."
    return f"rename or delete it{did_you_mean(key, known)}."


def _is_valid_count(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return value.isdigit() and key in ("main_process_port", "machine_rank")  # these two work in quotes
    least = 1 if key in ("num_processes", "num_machines") else 0
    return type(value) is int and value >= least


def _check_section(config: dict[str, Any], name: str, report: Report) -> None:
    options = _launcher_options()
    for key, value in section(config, name).items():
        path = f"{name}.{key}"
        if key == "shutdown_timeout" and _is_number(value):
            continue  # an option of torchrun, which accelerate passes on
        if key not in options:
            lacks_prefix = name == "parallelism_config" and not key.startswith(name)
            suggestion = did_you_mean(f"{name}_{key}" if lacks_prefix else key, options)
            report.error(path, "accelerate has no such key.", IGNORED, f"rename or delete it{suggestion}.")
        elif _choices(key) is not None:
            _check_choice(path, value, report)
        elif options[key].type in (int, float) and value != "auto" and not _is_number(value):
            report.error(path, f"{brief(value)} is not a number.", RAISES, "write a number.")


def _is_number(value: Any) -> bool:
    return brief(value).strip('"').replace(".", "", 1).isdigit()
