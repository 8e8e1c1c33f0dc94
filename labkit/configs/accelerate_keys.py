"""The keys of an accelerate config and their values, as the installed accelerate defines them."""

from __future__ import annotations

import functools
import typing
from typing import Any

from labkit.configs.findings import Report, brief
from labkit.errors import did_you_mean

RAISES, IGNORED = "The launch fails.", "accelerate ignores it without a word."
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
    is_switch = key.startswith("zero3_") or (
        key.startswith("fsdp_") and getattr(_launcher_options().get(key), "default", None) in switch
    )
    return known.get(key, switch if is_switch else None)


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    found = config[name] if isinstance(config.get(name), dict) else {}
    return {
        f"fsdp_{k}" if name == "fsdp_config" and not k.startswith("fsdp") else k: v
        for k, v in found.items()
        if v is not None
    }


def sound(config: dict[str, Any], report: Report) -> bool:
    """Whether the keys and values are good enough for the rest to be judged."""
    before = len(report.findings)
    _top_level(config, report)
    for name in (*SECTIONS, "parallelism_config"):
        _keys_of_section(config, name, report)
    return not any(finding.level == "error" for finding in report.findings[before:])


def _value(path: str, value: Any, report: Report) -> None:
    key = path.rpartition(".")[2]
    if value is None or (choices := _choices(key)) is None or (key == "distributed_type" and value is False):
        return
    text = brief(value).strip('"')
    if text in choices or (
        key != "distributed_type" and key != "fsdp_state_dict_type" and text.lower() in map(str.lower, choices)
    ):
        return
    fix = (
        "write 'no' in quotes: YAML reads a bare no as false."
        if value is False and "no" in choices
        else f"use one of {', '.join(choices)}{did_you_mean(text.upper(), choices) or did_you_mean(text, choices)}."
    )
    report.error(path, f"{brief(value)} is not one of its values.", RAISES, fix)


def _top_level(config: dict[str, Any], report: Report) -> None:
    from accelerate.commands.config.config_args import ClusterConfig

    fields = {name: field.type for name, field in ClusterConfig.__dataclass_fields__.items()}
    for key, value in config.items():
        types = typing.get_args(fields.get(key)) or (fields.get(key),)
        if key not in fields and key not in ("fp16", "dynamo_backend"):
            home = (
                "fsdp_config"
                if key.startswith("fsdp_")
                else "deepspeed_config"
                if key in OWNED_BY_JSON or key.startswith(("zero", "deepspeed_"))
                else None
            )
            fix = (
                f"indent it under {home}."
                if home and key in _launcher_options()
                else f"rename or delete it{did_you_mean(key, fields)}."
            )
            report.error(key, "accelerate has no such key here.", RAISES, fix)
        elif (
            int in types
            and value is not None
            and (type(value) is not int or value < (key in ("num_processes", "num_machines")))
        ):
            quoted = isinstance(value, str) and value.isdigit() and key in ("main_process_port", "machine_rank")
            if not quoted:
                report.error(
                    key, f"{brief(value)} is not a positive whole number.", RAISES, "write a number, without quotes."
                )
        elif dict in types and value is not None and not isinstance(value, dict):
            report.error(key, "It must be a section of indented keys.", RAISES, "indent its keys under it.")
        else:
            _value(key, value, report)
    if config.get("distributed_type") is None:
        report.error("distributed_type", "It is missing.", RAISES, "add it: MULTI_GPU, FSDP or DEEPSPEED.")


def _keys_of_section(config: dict[str, Any], name: str, report: Report) -> None:
    options = _launcher_options()
    for key, value in section(config, name).items():
        if key not in options:
            near = did_you_mean(
                f"{name}_{key}" if name == "parallelism_config" and not key.startswith(name) else key, options
            )
            report.error(f"{name}.{key}", "accelerate has no such key.", IGNORED, f"rename or delete it{near}.")
        elif (
            options[key].type in (int, float)
            and _choices(key) is None
            and value != "auto"
            and not brief(value).strip('"').replace(".", "", 1).isdigit()
        ):
            report.error(f"{name}.{key}", f"{brief(value)} is not a number.", RAISES, "write a number.")
        else:
            _value(f"{name}.{key}", value, report)
