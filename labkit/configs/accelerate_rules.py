"""Find settings in an accelerate config that are each valid, but wrong together."""

from __future__ import annotations

import math
from typing import Any

from labkit.configs import accelerate_keys
from labkit.configs.accelerate_keys import IGNORED, OWNED_BY_JSON, RAISES, SECTIONS
from labkit.configs.reading import Report, brief, is_on, mesh_sizes, section

# The keys that only FSDP1 reads. With the value given here, the key asks for what FSDP2 does anyway.
_FSDP1_ONLY = {
    "fsdp_sharding_strategy": None,
    "fsdp_backward_prefetch": None,
    "fsdp_forward_prefetch": False,
    "fsdp_use_orig_params": True,
    "fsdp_sync_module_states": True,
}


def check(config: dict[str, Any], report: Report) -> bool:
    """Report what is wrong in the config. Return whether it is sound enough to have a layout."""
    if not accelerate_keys.check(config, report):
        return False
    _check_ranks(config, report)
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
        _check_fsdp(section(config, "fsdp_config"), report)
    if kind == "DEEPSPEED":
        _check_deepspeed(config, report)
    return True


def _check_ranks(config: dict[str, Any], report: Report) -> None:
    kind = config["distributed_type"] or "NO"
    world_size = config.get("num_processes")
    if world_size is None:
        if kind != "NO":
            report.warning(
                "num_processes", "It is missing.", "The launch fails unless --num_processes is given.", "add it."
            )
        return
    lacks_mpi = kind == "MULTI_CPU" and not section(config, "mpirun_config").get("mpirun_hostfile")
    if world_size > 1 and (kind == "NO" or lacks_mpi):
        report.error(
            "distributed_type",
            f"{kind} starts one process here, not {world_size}.",
            "The run silently has one rank.",
            "use MULTI_GPU, which also serves CPU ranks.",
        )
    nodes = config.get("num_machines") or 1
    if nodes > 1:
        _check_nodes(config, world_size, nodes, report)
    cards = brief(config.get("gpu_ids") or "all").strip('"').split(",")
    if cards[0] not in ("all", "-1") and len(cards) < world_size // nodes:
        report.error(
            "gpu_ids",
            f"It names {len(cards)} GPU(s) for {world_size // nodes} ranks.",
            "Ranks fail, or share a card.",
            "name one for each rank, or write all.",
        )
    _check_mesh(config, world_size, report)


def _check_nodes(config: dict[str, Any], world_size: int, nodes: int, report: Report) -> None:
    if world_size % nodes:
        report.error(
            "num_processes",
            f"{world_size} does not divide among {nodes} machines.",
            f"Each starts {world_size // nodes}, and the rest silently never start.",
            "count the ranks of all machines together.",
        )
    if int(config.get("machine_rank") or 0) >= nodes:
        report.error(
            "machine_rank",
            f"{nodes} machines are numbered from 0 to {nodes - 1}.",
            "The ranks wait for a machine that never comes.",
            "number them from 0.",
        )
    if not config.get("main_process_ip"):
        report.warning(
            "main_process_ip",
            "It is missing.",
            "The machines cannot connect unless --main_process_ip is given.",
            "add node 0's address.",
        )
    if config.get("main_process_port") == 0:
        report.error(
            "main_process_port",
            "With 0, each machine picks a port of its own.",
            "The machines never connect.",
            "give all the same port.",
        )


def _check_mesh(config: dict[str, Any], world_size: int, report: Report) -> None:
    sizes = mesh_sizes(config)
    if not sizes:
        return
    key, product = "parallelism_config", math.prod(sizes.values())
    in_use = {axis for axis, size in sizes.items() if size > 1}
    is_fsdp2 = config["distributed_type"] == "FSDP" and _is_fsdp2(section(config, "fsdp_config"))
    if 0 in sizes.values():
        report.error(key, "One of its sizes is 0.", RAISES, "write 1 for an axis that is not used.")
    elif {"cp", "sp"} <= in_use:
        report.error(key, "cp_size and sp_size both split the sequence.", RAISES, "set one of them to 1.")
    elif config["distributed_type"] == "DEEPSPEED":
        if "cp" in in_use:
            report.error(key, "cp_size needs FSDP2.", RAISES, "under DeepSpeed, split the sequence with sp_size.")
    elif "sp" in in_use:
        report.error(key, "sp_size is Ulysses, and needs DeepSpeed.", RAISES, "under FSDP2, use cp_size.")
    elif not is_fsdp2 and (in_use != {"tp"} or config["distributed_type"] != "MULTI_GPU"):
        report.error(key, "It needs FSDP2.", RAISES, "use distributed_type: FSDP with fsdp_version: 2.")
    elif product != world_size:
        report.error(
            key, f"Its sizes multiply to {product}, not {world_size}.", RAISES, "make them multiply to num_processes."
        )
    elif {"cp", "dp_replicate"} <= in_use and "dp_shard" not in in_use:
        report.error(
            key,
            "With cp_size and dp_replicate_size, accelerate also needs a dp_shard_size above 1.",
            RAISES,
            "move the ranks of dp_replicate_size to dp_shard_size.",
        )
    elif is_fsdp2 and in_use == {"tp"}:
        report.warning(
            key,
            "Tensor parallelism takes all the ranks, so FSDP has none to shard over.",
            "accelerate refuses that; labkit.sft leaves FSDP out.",
            "use distributed_type: MULTI_GPU, and delete fsdp_config.",
        )
    ranks_per_node = world_size // (config.get("num_machines") or 1)
    if product == world_size and ranks_per_node % sizes.get("tp", 1):
        report.warning(
            key,
            "A TP group spans machines.",
            "Every layer waits for the network.",
            f"use a tp_size that divides {ranks_per_node}.",
        )


def _is_fsdp2(fsdp: dict[str, Any]) -> bool:
    return str(fsdp.get("fsdp_version")) == "2"


def _is_switch(value: Any) -> bool:
    return str(value).lower() in ("true", "false")


def _check_fsdp(fsdp: dict[str, Any], report: Report) -> None:
    if _is_fsdp2(fsdp):
        _check_fsdp2(fsdp, report)
    else:
        _check_fsdp1(fsdp, report)
    if fsdp.get("fsdp_sync_module_states") is False and fsdp.get("fsdp_cpu_ram_efficient_loading") is not False:
        report.error(
            "fsdp_config.fsdp_sync_module_states",
            "RAM-efficient loading needs it, to send rank 0's weights to the other ranks.",
            RAISES,
            "set it to true.",
        )
    wraps_nothing = str(fsdp.get("fsdp_auto_wrap_policy", "NO_WRAP")).upper() == "NO_WRAP"
    if wraps_nothing and _is_fsdp2(fsdp) and is_on(fsdp.get("fsdp_activation_checkpointing")):
        report.error(
            "fsdp_config.fsdp_activation_checkpointing",
            "It checkpoints the layers that fsdp_auto_wrap_policy picks, and that policy picks none.",
            "The run fails once the model has loaded.",
            "set fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP.",
        )
    elif wraps_nothing:
        report.warning(
            "fsdp_config.fsdp_auto_wrap_policy",
            "No layer is wrapped on its own.",
            "The whole model is gathered at once.",
            "use TRANSFORMER_BASED_WRAP.",
        )
    state_dict_type = fsdp.get("fsdp_state_dict_type")
    if state_dict_type in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        report.warning(
            "fsdp_config.fsdp_state_dict_type",
            f"It is {state_dict_type}.",
            "Trainer.save_model silently writes no weights; labkit.sft gathers them itself.",
            "in a script of your own, switch to FULL_STATE_DICT before the last save.",
        )


def _check_fsdp2(fsdp: dict[str, Any], report: Report) -> None:
    for key, harmless_value in _FSDP1_ONLY.items():
        if key not in fsdp:
            continue
        tell = report.warning if is_on(fsdp[key]) == harmless_value else report.error
        fix = "use fsdp_reshard_after_forward." if key == "fsdp_sharding_strategy" else "delete it."
        tell(f"fsdp_config.{key}", "It belongs to FSDP1, and fsdp_version is 2.", IGNORED, fix)
    reshard = fsdp.get("fsdp_reshard_after_forward")
    if reshard is not None and not _is_switch(reshard) and str(reshard) != "1":
        report.error(
            "fsdp_config.fsdp_reshard_after_forward",
            f"{reshard} is a value of FSDP1.",
            RAISES,
            "write true for FULL_SHARD, or false for SHARD_GRAD_OP.",
        )
    if fsdp.get("fsdp_state_dict_type") == "LOCAL_STATE_DICT":
        report.error(
            "fsdp_config.fsdp_state_dict_type",
            "LOCAL_STATE_DICT is a value of FSDP1.",
            RAISES,
            "use SHARDED_STATE_DICT.",
        )


def _check_fsdp1(fsdp: dict[str, Any], report: Report) -> None:
    reshard = fsdp.get("fsdp_reshard_after_forward")
    strategy = fsdp.get("fsdp_sharding_strategy", "FULL_SHARD")
    if reshard is not None and str(reshard).upper() != str(strategy).upper():
        report.error(
            "fsdp_config.fsdp_reshard_after_forward",
            "It is FSDP2's setting, and this is FSDP1.",
            IGNORED,
            "set fsdp_version: 2, or use fsdp_sharding_strategy.",
        )


def _check_deepspeed(config: dict[str, Any], report: Report) -> None:
    settings = section(config, "deepspeed_config")
    if settings.get("deepspeed_config_file"):
        misplaced = sorted(f"deepspeed_config.{key}" for key in settings if key in OWNED_BY_JSON)
        if config.get("mixed_precision") is not None:
            misplaced.append("mixed_precision")
        for path in misplaced:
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
    if stage == 3 and not is_on(settings.get("zero3_save_16bit_model")):
        report.error(
            "deepspeed_config.zero3_save_16bit_model",
            "It is off.",
            "Trainer.save_model writes no weights that from_pretrained can load.",
            "set it to true.",
            stops_labkit=False,
        )
