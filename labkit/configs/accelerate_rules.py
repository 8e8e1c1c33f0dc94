"""What can be wrong in an accelerate config. The keys and their values come from the installed accelerate."""

from __future__ import annotations

import functools
import math
import typing
from typing import Any

from labkit.configs.findings import Report, brief
from labkit.errors import did_you_mean

_RAISES, _IGNORED = "The launch fails.", "accelerate ignores it without a word."
_SECTIONS = {"fsdp_config": "FSDP", "deepspeed_config": "DEEPSPEED"}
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
# FSDP1's keys, and the value with which each says only what FSDP2 does anyway.
_FSDP1_ONLY = {
    "sharding_strategy": None,
    "backward_prefetch": None,
    "forward_prefetch": False,
    "use_orig_params": True,
    "sync_module_states": True,
}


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


def on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    found = config[name] if isinstance(config.get(name), dict) else {}
    return {
        f"fsdp_{k}" if name == "fsdp_config" and not k.startswith("fsdp") else k: v
        for k, v in found.items()
        if v is not None
    }


def check(config: dict[str, Any], report: Report) -> bool:
    """Whether the keys and values are sound enough for the rest to be judged."""
    before = len(report.findings)
    _top_level(config, report)
    for name in (*_SECTIONS, "parallelism_config"):
        _keys_of_section(config, name, report)
    if any(finding.level == "error" for finding in report.findings[before:]):
        return False
    _processes(config, report)
    kind = config["distributed_type"]
    for name, owner in _SECTIONS.items():
        if section(config, name) and kind != owner:
            report.error(
                name,
                f"distributed_type is {kind}, not {owner}.",
                "The whole section is ignored, and nothing in it takes effect.",
                f"set distributed_type: {owner}, or delete the section.",
            )
    if kind == "FSDP":
        _fsdp(section(config, "fsdp_config"), report)
    if kind == "DEEPSPEED":
        _deepspeed(config, report)
    return True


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
    report.error(path, f"{brief(value)} is not one of its values.", _RAISES, fix)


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
            report.error(key, "accelerate has no such key here.", _RAISES, fix)
        elif (
            int in types
            and value is not None
            and (type(value) is not int or value < (key in ("num_processes", "num_machines")))
        ):
            quoted = isinstance(value, str) and value.isdigit() and key in ("main_process_port", "machine_rank")
            if not quoted:
                report.error(
                    key, f"{brief(value)} is not a positive whole number.", _RAISES, "write a number, without quotes."
                )
        elif dict in types and value is not None and not isinstance(value, dict):
            report.error(key, "It must be a section of indented keys.", _RAISES, "indent its keys under it.")
        else:
            _value(key, value, report)
    if config.get("distributed_type") is None:
        report.error("distributed_type", "It is missing.", _RAISES, "add it: MULTI_GPU, FSDP or DEEPSPEED.")


def _keys_of_section(config: dict[str, Any], name: str, report: Report) -> None:
    options = _launcher_options()
    for key, value in section(config, name).items():
        if key not in options:
            near = did_you_mean(
                f"{name}_{key}" if name == "parallelism_config" and not key.startswith(name) else key, options
            )
            report.error(f"{name}.{key}", "accelerate has no such key.", _IGNORED, f"rename or delete it{near}.")
        elif (
            options[key].type in (int, float)
            and _choices(key) is None
            and value != "auto"
            and not brief(value).strip('"').replace(".", "", 1).isdigit()
        ):
            report.error(f"{name}.{key}", f"{brief(value)} is not a number.", _RAISES, "write a number.")
        else:
            _value(f"{name}.{key}", value, report)


def _processes(config: dict[str, Any], report: Report) -> None:
    kind, processes, nodes = (
        config["distributed_type"] or "NO",
        config.get("num_processes"),
        config.get("num_machines") or 1,
    )
    if processes is None:
        if kind != "NO":
            report.warning(
                "num_processes", "It is missing.", "The launch fails unless --num_processes is given.", "add it."
            )
        return
    if processes > 1 and (
        kind == "NO" or (kind == "MULTI_CPU" and not section(config, "mpirun_config").get("mpirun_hostfile"))
    ):
        report.error(
            "distributed_type",
            f"{kind} starts one process here, not {processes}.",
            "The run silently has one rank.",
            "use MULTI_GPU, which also serves CPU ranks.",
        )
    if processes % nodes:
        report.error(
            "num_processes",
            f"{processes} does not divide among {nodes} machines.",
            f"Each starts {processes // nodes}, and the rest silently never start.",
            "count the ranks of all machines together.",
        )
    if int(config.get("machine_rank") or 0) >= nodes > 1:
        report.error(
            "machine_rank",
            f"{nodes} machines are numbered from 0 to {nodes - 1}.",
            "The ranks wait for a machine that never comes.",
            "number them from 0.",
        )
    if nodes > 1 and not config.get("main_process_ip"):
        report.warning(
            "main_process_ip",
            "It is missing.",
            "The machines cannot meet unless --main_process_ip is given.",
            "add node 0's address.",
        )
    if nodes > 1 and config.get("main_process_port") == 0:
        report.error(
            "main_process_port",
            "With 0, each machine picks a port of its own.",
            "They never meet.",
            "give all the same port.",
        )
    cards = brief(config.get("gpu_ids") or "all").strip('"').split(",")
    if cards[0] not in ("all", "-1") and len(cards) < processes // nodes:
        report.error(
            "gpu_ids",
            f"It names {len(cards)} GPU(s) for {processes // nodes} ranks.",
            "Ranks fail, or share a card.",
            "name one for each rank, or write all.",
        )
    if sizes := {
        k: int(float(v))
        for k, v in section(config, "parallelism_config").items()
        if k.endswith("_size") and v != "auto"
    }:
        if kind != "FSDP" or str(section(config, "fsdp_config").get("fsdp_version")) != "2":
            if kind != "DEEPSPEED":
                report.error(
                    "parallelism_config", "It needs FSDP2.", _RAISES, "use distributed_type: FSDP with fsdp_version: 2."
                )
        elif math.prod(sizes.values()) != processes:
            report.error(
                "parallelism_config",
                f"Its sizes multiply to {math.prod(sizes.values())}, not {processes}.",
                _RAISES,
                "make them multiply to num_processes.",
            )


def _fsdp(fsdp: dict[str, Any], report: Report) -> None:
    def path(key: str) -> str:
        return f"fsdp_config.fsdp_{key}"

    reshard, state = fsdp.get("fsdp_reshard_after_forward"), fsdp.get("fsdp_state_dict_type")
    is_switch = str(reshard).lower() in ("true", "false")
    if str(fsdp.get("fsdp_version", 1)) == "2":
        for key, harmless in _FSDP1_ONLY.items():
            if f"fsdp_{key}" in fsdp:
                tell = report.warning if harmless is not None and on(fsdp[f"fsdp_{key}"]) == harmless else report.error
                tell(
                    path(key),
                    "It belongs to FSDP1, and fsdp_version is 2.",
                    _IGNORED,
                    "use fsdp_reshard_after_forward." if key == "sharding_strategy" else "delete it.",
                )
        if reshard is not None and not is_switch and str(reshard) != "1":
            report.error(
                path("reshard_after_forward"),
                f"{reshard} is a value of FSDP1.",
                _RAISES,
                "write true for FULL_SHARD, or false for SHARD_GRAD_OP.",
            )
        if state == "LOCAL_STATE_DICT":
            report.error(
                path("state_dict_type"), "LOCAL_STATE_DICT is a value of FSDP1.", _RAISES, "use SHARDED_STATE_DICT."
            )
    elif reshard is not None and (
        is_switch or str(reshard).upper() != str(fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")).upper()
    ):
        report.error(
            path("reshard_after_forward"),
            "It is FSDP2's setting, and this is FSDP1.",
            _IGNORED,
            "set fsdp_version: 2, or use fsdp_sharding_strategy.",
        )
    if fsdp.get("fsdp_sync_module_states") is False and fsdp.get("fsdp_cpu_ram_efficient_loading") is not False:
        report.error(
            path("sync_module_states"),
            "RAM-efficient loading needs it, to deal out rank 0's weights.",
            _RAISES,
            "set it to true.",
        )
    if str(fsdp.get("fsdp_auto_wrap_policy", "NO_WRAP")).upper() == "NO_WRAP":
        report.warning(
            path("auto_wrap_policy"),
            "No layer is wrapped on its own.",
            "The whole model is gathered at once.",
            "use TRANSFORMER_BASED_WRAP.",
        )
    if state in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        report.warning(
            path("state_dict_type"),
            f"It is {state}.",
            "Trainer.save_model silently writes no weights; labkit.sft gathers them itself.",
            "in a script of your own, switch to FULL_STATE_DICT before the last save.",
        )


def _deepspeed(config: dict[str, Any], report: Report) -> None:
    settings = section(config, "deepspeed_config")
    if settings.get("deepspeed_config_file"):
        given = {f"deepspeed_config.{key}" for key in settings if key in OWNED_BY_JSON}
        for path in sorted(given | ({"mixed_precision"} if config.get("mixed_precision") is not None else set())):
            report.error(
                path, "The DeepSpeed file owns this setting.", _RAISES, "delete it here, and set it in the JSON file."
            )
        return
    stage = int(settings.get("zero_stage", 2))
    if stage < 3 and str(settings.get("offload_param_device", "none")).lower() != "none":
        report.error(
            "deepspeed_config.offload_param_device",
            f"Only stage 3 offloads weights, and this is stage {stage}.",
            "The weights stay on the GPU.",
            "use zero_stage: 3, or none.",
        )
    if stage == 3 and not on(settings.get("zero3_save_16bit_model")):
        report.error(
            "deepspeed_config.zero3_save_16bit_model",
            "It is off.",
            "Trainer.save_model writes no weights that from_pretrained can load.",
            "set it to true.",
            stops_labkit=False,
        )
