"""The text of each config, with a comment on every setting."""

from __future__ import annotations

import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from labkit.errors import UserError
from labkit.planner.setups import Setup


@dataclass(frozen=True)
class Launch:
    processes: int  # over all nodes
    device: str
    nodes: int = 1
    shard_size: int | None = None  # HSDP's group; by default a node, or on one node half the ranks
    reshard: bool = True
    offload: bool = False

    def __post_init__(self) -> None:
        if self.processes < 1 or self.nodes < 1:
            raise UserError("A run needs at least 1 process and 1 node.")
        if self.device not in ("cpu", "cuda"):
            raise UserError(f"The device must be auto, cpu or cuda, not {self.device!r}.")
        if self.processes % self.nodes:
            raise UserError(
                f"{self.processes} processes, counted over all nodes, do not divide among {self.nodes} nodes."
            )
        if self.shard_size and self.processes % self.shard_size:
            raise UserError(f"A shard group of {self.shard_size} does not divide {self.processes} processes.")

    @property
    def group(self) -> int:
        in_node = self.processes // self.nodes
        return self.shard_size or (
            in_node if self.nodes > 1 and in_node > 1 else Setup(self.processes, strategy="hsdp").group
        )


def _common(launch: Launch, title: str, kind: str) -> list[str]:
    lines = [f"# {title}", "compute_environment: LOCAL_MACHINE", f"distributed_type: {kind}"]
    lines += [f"num_processes: {launch.processes}  # the world size", f"num_machines: {launch.nodes}"]
    if launch.device == "cpu":
        lines += ["gpu_ids: '-1,-1'  # hide any GPU, so that the ranks use the CPU"]
    if launch.nodes > 1:
        return [
            *lines,
            "# Each node runs the same command, and overrides these three, as train.sbatch does.",
            "machine_rank: 0  # --machine_rank: this node's number",
            "main_process_ip: 127.0.0.1  # --main_process_ip: node 0's address",
            "main_process_port: null  # --main_process_port: a free port on node 0, the same for all",
        ]
    lines += ["main_process_port: 0  # any free port, so that two runs do not collide"]
    if metadata.entry_points(group="torchrun.handlers", name="loopback"):
        lines += ["mpirun_config:  # no MPI is used: accelerate passes these on only from a section"]
        lines += [
            "  rdzv_backend: loopback  # where the ranks meet: closed to other machines",
            "  rdzv_endpoint: 127.0.0.1:0",
            "  quiet: true  # when a rank fails, show its message and not the launcher's traceback",
        ]
    return lines


def _precision(launch: Launch) -> str:
    if launch.device == "cpu":
        return "mixed_precision: 'no'  # most CPUs are slower in bf16 than in fp32"
    return "mixed_precision: bf16  # compute in bf16, and update the weights in fp32"


def ddp(launch: Launch) -> list[str]:
    kind = "MULTI_GPU" + "  # on CPUs too: MULTI_CPU needs MPI, and without it runs one process" * (
        launch.device == "cpu"
    )
    if launch.processes == 1:
        kind = "'NO'  # one process has nobody to average with"
    return [
        *_common(launch, "DDP: every rank holds the whole model, and gradients are averaged.", kind),
        _precision(launch),
    ]


def fsdp2(
    launch: Launch, title: str = "FSDP2: weights, gradients and optimizer state are sharded over all ranks."
) -> list[str]:
    return [
        *_common(launch, title, "FSDP"),
        _precision(launch),
        "fsdp_config:",
        "  fsdp_version: 2",
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # gather one decoder layer at a time",
        f"  fsdp_reshard_after_forward: {json.dumps(launch.reshard)}  # true is ZeRO-3; false keeps layers gathered, like ZeRO-2",
        "  fsdp_cpu_ram_efficient_loading: true  # one rank reads the weights and deals them out",
        "  fsdp_state_dict_type: SHARDED_STATE_DICT  # each rank saves its own part, and any world size can resume",
        "  fsdp_activation_checkpointing: false  # labkit.sft uses the model's own; never turn on both",
        f"  fsdp_offload_params: {json.dumps(launch.offload)}  # true keeps the shards in the host's memory",
    ]


def hsdp(launch: Launch) -> list[str]:
    return [
        *fsdp2(launch, "HSDP: FSDP2 within each group of ranks, and DDP between the groups."),
        "parallelism_config:",
        f"  parallelism_config_dp_shard_size: {launch.group}  # the ranks that share one copy",
        f"  parallelism_config_dp_replicate_size: {launch.processes // launch.group}  # the copies",
    ]


def zero(launch: Launch, stage: int, json_path: Path) -> list[str]:
    sharded = ["optimizer state is", "optimizer state and gradients are", "optimizer state, gradients and weights are"][
        stage - 1
    ]
    lines = _common(launch, f"DeepSpeed ZeRO-{stage}: {sharded} sharded.", "DEEPSPEED")
    lines += [
        "deepspeed_config:  # precision and all ZeRO settings belong in the JSON file; accelerate rejects them here"
    ]
    lines += [f"  deepspeed_config_file: {json.dumps(str(json_path), ensure_ascii=False)}"]
    lines += [f"  zero3_init_flag: {json.dumps(stage == 3)}  # true shards each weight as it is loaded"]
    return lines + ["  deepspeed_multinode_launcher: standard  # one launcher on each node, and no ssh"] * (
        launch.nodes > 1
    )


def deepspeed(launch: Launch, stage: int) -> dict[str, Any]:
    """JSON has no comments, and DeepSpeed ignores a top-level key that it does not know."""
    where = {"device": "cpu" if launch.offload else "none"}
    settings: dict[str, tuple[Any, str]] = {
        "stage": (stage, "1 shards the optimizer's state, 2 also the gradients, 3 also the weights"),
        "overlap_comm": (
            launch.device == "cuda",
            "reduce gradients while backward goes on; a CPU has no second stream for it",
        ),
        "reduce_bucket_size": ("auto", "gradient values in one message; auto is hidden_size squared"),
        "offload_optimizer": (where, "cpu keeps its state in the host's memory, and steps there"),
    }
    if stage < 3:
        settings["allgather_bucket_size"] = (200_000_000, "updated weights in one message")
    else:
        settings |= {
            "offload_param": (where, "cpu keeps the weights' shards there too"),
            "stage3_prefetch_bucket_size": ("auto", "weights gathered ahead of their use"),
            "stage3_param_persistence_threshold": ("auto", "smaller tensors, such as norms, stay gathered"),
            "stage3_max_reuse_distance": (0, "free each layer after use, even if backward wants it soon"),
            "stage3_gather_16bit_weights_on_model_save": (
                True,
                "without it, Trainer.save_model writes no loadable weights",
            ),
        }
    return {
        "_comments": {"auto": "the trainer fills these in from its own arguments, so the two cannot disagree"}
        | {name: comment for name, (_, comment) in settings.items()},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto" if launch.device == "cuda" else False},
        "zero_optimization": {name: value for name, (value, _) in settings.items()},
    } | ({"zero_force_ds_cpu_optimizer": False} if launch.offload else {})


def sbatch(launch: Launch) -> str:
    gpus = f"#SBATCH --gpus-per-node={launch.processes // launch.nodes}\n" * (launch.device == "cuda")
    return f"""#!/usr/bin/env bash
#SBATCH --job-name=labkit
#SBATCH --nodes={launch.nodes}
#SBATCH --ntasks-per-node=1
{gpus}#SBATCH --exclusive
#SBATCH --time=04:00:00

# sbatch train.sbatch CONFIG.yaml --model M --output-dir DIR --resume
# One launcher runs on each node and starts that node's ranks. Every node must see DIR.
set -euo pipefail
export CONFIG="$1"
shift
MAIN_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_NODE MAIN_PORT=$((20000 + SLURM_JOB_ID % 10000))

# The single quotes leave SLURM_NODEID to be read on each node.
srun --kill-on-bad-exit=1 bash -c 'accelerate launch --config_file "$CONFIG" --machine_rank "$SLURM_NODEID" \\
    --main_process_ip "$MAIN_NODE" --main_process_port "$MAIN_PORT" -m labkit.sft "$@"' launcher "$@"
"""


def everything(launch: Launch, folder: Path) -> dict[str, str]:
    """By file name. HSDP needs at least two groups of two."""
    yamls = {"ddp": ddp(launch), "fsdp2": fsdp2(launch)}
    if 1 < launch.group < launch.processes:
        yamls["hsdp"] = hsdp(launch)
    yamls |= {f"zero{stage}": zero(launch, stage, folder / f"zero{stage}.json") for stage in (1, 2, 3)}
    contents = {f"{name}.yaml": "\n".join(lines) + "\n" for name, lines in yamls.items()}
    contents |= {f"zero{stage}.json": json.dumps(deepspeed(launch, stage), indent=2) + "\n" for stage in (1, 2, 3)}
    return contents | ({"train.sbatch": sbatch(launch)} if launch.nodes > 1 else {})
