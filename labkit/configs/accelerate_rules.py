"""Settings in an accelerate config that are each valid, and wrong together."""

from __future__ import annotations

import math
from typing import Any

from labkit.configs.accelerate_keys import IGNORED, OWNED_BY_JSON, RAISES, SECTIONS, section, sound
from labkit.configs.findings import Report, brief

# FSDP1's keys, and the value with which each says only what FSDP2 does anyway.
_FSDP1_ONLY = {
    "sharding_strategy": None,
    "backward_prefetch": None,
    "forward_prefetch": False,
    "use_orig_params": True,
    "sync_module_states": True,
}


def on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def check(config: dict[str, Any], report: Report) -> bool:
    """Whether the keys and values are sound enough for the rest to be judged."""
    if not sound(config, report):
        return False
    _processes(config, report)
    kind = config["distributed_type"]
    for name, owner in SECTIONS.items():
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
                    "parallelism_config", "It needs FSDP2.", RAISES, "use distributed_type: FSDP with fsdp_version: 2."
                )
        elif math.prod(sizes.values()) != processes:
            report.error(
                "parallelism_config",
                f"Its sizes multiply to {math.prod(sizes.values())}, not {processes}.",
                RAISES,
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
                    IGNORED,
                    "use fsdp_reshard_after_forward." if key == "sharding_strategy" else "delete it.",
                )
        if reshard is not None and not is_switch and str(reshard) != "1":
            report.error(
                path("reshard_after_forward"),
                f"{reshard} is a value of FSDP1.",
                RAISES,
                "write true for FULL_SHARD, or false for SHARD_GRAD_OP.",
            )
        if state == "LOCAL_STATE_DICT":
            report.error(
                path("state_dict_type"), "LOCAL_STATE_DICT is a value of FSDP1.", RAISES, "use SHARDED_STATE_DICT."
            )
    elif reshard is not None and (
        is_switch or str(reshard).upper() != str(fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")).upper()
    ):
        report.error(
            path("reshard_after_forward"),
            "It is FSDP2's setting, and this is FSDP1.",
            IGNORED,
            "set fsdp_version: 2, or use fsdp_sharding_strategy.",
        )
    if fsdp.get("fsdp_sync_module_states") is False and fsdp.get("fsdp_cpu_ram_efficient_loading") is not False:
        report.error(
            path("sync_module_states"),
            "RAM-efficient loading needs it, to deal out rank 0's weights.",
            RAISES,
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
                path, "The DeepSpeed file owns this setting.", RAISES, "delete it here, and set it in the JSON file."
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
