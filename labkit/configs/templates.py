"""From a `Layout` to the text of its configs, with a comment on every setting."""

from __future__ import annotations

import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from labkit import files, machine, rules
from labkit.errors import UserError
from labkit.kernel_support import has_bf16
from labkit.layout import Layout
from labkit.planner import cards

_SHARDED_AT_STAGE = {
    1: "optimizer state is",
    2: "optimizer state and gradients are",
    3: "optimizer state, gradients and weights are",
}
_TORCHRUN_LINES = (
    "mpirun_config:  # no MPI is used: accelerate passes these on only from a section",
    "  shutdown_timeout: 900  # the seconds that the ranks have to save after SIGTERM, before torchrun kills them",
)


@dataclass(frozen=True)
class Cluster:
    """Where the ranks run."""

    device: str  # cpu or cuda
    nodes: int = 1
    precision: str = "mixed"  # on GPUs; fp16 for cards that have no bf16


def write(
    folder: str | Path,
    *,
    processes: int = 2,
    device: str = "auto",
    nodes: int = 1,
    shard_size: int | None = None,
    reshard: bool = True,
    offload: bool = False,
    gpu: str | None = None,
    precision: str | None = None,
    tp_size: int = 1,
) -> dict[str, Path]:
    """Write every config into the folder, and return each YAML file's path by its strategy. Edited files are kept.

    `processes` is the world size, over all nodes. A YAML file names its DeepSpeed file by way of `folder`, as given.
    `precision` is mixed or fp16. By default it suits the card that `gpu` names, or else this machine's.
    A `tp_size` above 1 adds `tp`: tensor parallelism, with FSDP2 over the ranks that it leaves.
    """
    folder = Path(folder)
    world_size = processes
    if device == "auto":
        is_for_cards = gpu or precision or machine.card_count() * nodes >= world_size
        device = "cuda" if is_for_cards else "cpu"
    cluster = Cluster(device, nodes, _precision(device, gpu, precision))
    _require_possible(world_size, cluster, shard_size)
    layouts = _layouts(world_size, cluster, shard_size, reshard=reshard, offload=offload)
    if tp_size != 1:
        layouts.append(_tensor_layout(world_size, cluster, tp_size, reshard=reshard, offload=offload))

    contents = {f"{layout.config_name}.yaml": accelerate_config(layout, cluster, folder) for layout in layouts}
    for layout in layouts:
        if layout.uses_deepspeed:
            contents[f"{layout.name}.json"] = json.dumps(deepspeed_config(layout, cluster), indent=2) + "\n"
    if nodes > 1:
        contents["train.sbatch"] = sbatch(world_size, cluster)

    for name, outcome in files.write_unless_edited(folder, contents).items():
        if outcome == "kept":
            print(f"Kept your edited {name}. Delete it to get a new one.")
    return {layout.config_name: folder / f"{layout.config_name}.yaml" for layout in layouts}


def _precision(device: str, gpu: str | None, asked: str | None) -> str:
    if asked not in (None, "mixed", "fp16"):
        raise UserError(f"A config's precision must be mixed or fp16, not {asked!r}.")
    if device == "cpu":
        if gpu or asked:
            raise UserError("Configs for CPUs are in fp32: leave the card and the precision out.")
        return "mixed"
    if gpu:
        cards.memory_of(gpu)  # refuses a misspelt name
        card = cards.capability_of(gpu)
    else:
        card = None if asked else machine.capability()
    if card is None or has_bf16(card):
        return asked or "mixed"
    if asked == "mixed":
        raise UserError(f"A {gpu} has no bf16: use the precision fp16.")
    return "fp16"


def _require_possible(world_size: int, cluster: Cluster, shard_size: int | None) -> None:
    if world_size < 1 or cluster.nodes < 1:
        raise UserError("A run needs at least 1 process and 1 node.")
    if cluster.device not in ("cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not {cluster.device!r}.")
    if world_size % cluster.nodes:
        raise UserError(f"{world_size} processes, counted over all nodes, do not divide among {cluster.nodes} nodes.")
    if shard_size and world_size % shard_size:
        raise UserError(f"A shard group of {shard_size} does not divide {world_size} processes.")


def _layouts(
    world_size: int, cluster: Cluster, shard_size: int | None, *, reshard: bool, offload: bool
) -> list[Layout]:
    """One for each strategy that these ranks allow."""
    ranks_per_node = world_size // cluster.nodes
    if not shard_size and cluster.nodes > 1 and ranks_per_node > 1:
        shard_size = ranks_per_node  # the frequent traffic then stays inside each node
    hsdp = Layout.preset("hsdp", world_size, shard_size=shard_size or None, reshard=reshard, offload=offload)

    layouts = [Layout.preset("ddp", world_size), Layout.preset("fsdp2", world_size, reshard=reshard, offload=offload)]
    if hsdp.replicas > 1 and hsdp.shards > 1:
        layouts.append(hsdp)
    return layouts + [Layout.preset(name, world_size, offload=offload) for name in ("zero1", "zero2", "zero3")]


def _tensor_layout(world_size: int, cluster: Cluster, tp_size: int, *, reshard: bool, offload: bool) -> Layout:
    layout = Layout.preset("fsdp2", world_size, tp_size=tp_size, reshard=reshard, offload=offload)
    rules.require(rules.Job(layout=layout, precision=cluster.precision))
    return layout


def accelerate_config(layout: Layout, cluster: Cluster, folder: Path) -> str:
    if layout.uses_deepspeed:
        lines = _deepspeed_lines(layout, cluster, folder / f"{layout.name}.json")
    elif layout.uses_fsdp:
        lines = _fsdp2_lines(layout, cluster)
    else:
        lines = _ddp_lines(layout, cluster)
    if layout.tp_size > 1:
        lines[0] = "# Tensor parallelism: neighbouring ranks split each matrix, and work on the same batch."
        lines += _tensor_lines(layout)
    return "\n".join(lines) + "\n"


def _launcher_lines(layout: Layout, cluster: Cluster, title: str, distributed_type: str) -> list[str]:
    """How the ranks start and meet."""
    lines = [
        f"# {title}",
        "compute_environment: LOCAL_MACHINE",
        f"distributed_type: {distributed_type}",
        f"num_processes: {layout.world_size}  # the world size",
        f"num_machines: {cluster.nodes}",
    ]
    if cluster.device == "cpu":
        lines.append("gpu_ids: '-1,-1'  # hide any GPU, so that the ranks use the CPU")
    if cluster.nodes > 1:
        return [
            *lines,
            "# Each node runs the same command, and overrides these three, as train.sbatch does.",
            "machine_rank: 0  # --machine_rank: this node's number",
            "main_process_ip: 127.0.0.1  # --main_process_ip: node 0's address",
            "main_process_port: null  # --main_process_port: a free port on node 0, the same for all",
            *_TORCHRUN_LINES,
        ]
    lines += ["main_process_port: 0  # any free port, so that two runs do not collide", *_TORCHRUN_LINES]
    if metadata.entry_points(group="torchrun.handlers", name="loopback"):
        lines += [
            "  rdzv_backend: loopback  # where the ranks meet: closed to other machines",
            "  rdzv_endpoint: 127.0.0.1:0",
            "  quiet: true  # when a rank fails, show its message and not the launcher's traceback",
        ]
    return lines


def _precision_line(cluster: Cluster) -> str:
    if cluster.device == "cpu":
        return "mixed_precision: 'no'  # most CPUs are slower in bf16 than in fp32"
    if cluster.precision == "fp16":
        return "mixed_precision: fp16  # for cards with no bf16: compute in fp16, scale the loss, and update in fp32"
    return "mixed_precision: bf16  # compute in bf16, and update the weights in fp32"


def _ddp_lines(layout: Layout, cluster: Cluster) -> list[str]:
    if layout.world_size == 1:
        distributed_type = "MULTI_GPU  # for one process too: under 'NO', it has only 5 seconds to save after SIGTERM"
    elif cluster.device == "cpu":
        distributed_type = "MULTI_GPU  # on CPUs too: MULTI_CPU needs MPI, and without it runs one process"
    else:
        distributed_type = "MULTI_GPU"
    title = "DDP: every rank holds the whole model, and gradients are averaged."
    return [*_launcher_lines(layout, cluster, title, distributed_type), _precision_line(cluster)]


def _fsdp2_lines(layout: Layout, cluster: Cluster) -> list[str]:
    if layout.is_hybrid:
        title = "HSDP: FSDP2 within each group of ranks, and DDP between the groups."
    else:
        title = "FSDP2: weights, gradients and optimizer state are sharded over all ranks."
    reshard = json.dumps(not layout.keeps_weights_gathered)
    lines = [
        *_launcher_lines(layout, cluster, title, "FSDP"),
        _precision_line(cluster),
        "fsdp_config:",
        "  fsdp_version: 2",
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # gather one decoder layer at a time",
        f"  fsdp_reshard_after_forward: {reshard}  # true is ZeRO-3; false keeps layers gathered, like ZeRO-2",
        "  fsdp_cpu_ram_efficient_loading: true  # one rank reads the weights and deals them out",
        "  fsdp_state_dict_type: SHARDED_STATE_DICT  # each rank saves its own part, and any world size can resume",
        "  fsdp_activation_checkpointing: false  # labkit.sft uses the model's own; never turn on both",
        f"  fsdp_offload_params: {json.dumps(layout.offload)}  # true keeps the shards in the host's memory",
    ]
    if layout.is_hybrid:
        lines += [
            "parallelism_config:",
            f"  parallelism_config_dp_shard_size: {layout.shards}  # the ranks that share one copy",
            f"  parallelism_config_dp_replicate_size: {layout.replicas}  # the copies",
        ]
    return lines


def _tensor_lines(layout: Layout) -> list[str]:
    return [
        "parallelism_config:  # a script must load its model with a DistributedConfig of these sizes, as labkit.sft does",
        f"  parallelism_config_tp_size: {layout.tp_size}  # the ranks of one TP group; it must divide the model's heads",
        f"  parallelism_config_dp_shard_size: {layout.shards}  # the groups: each has its own batch, and FSDP2 shards over them",
    ]


def _deepspeed_lines(layout: Layout, cluster: Cluster, json_path: Path) -> list[str]:
    title = f"DeepSpeed ZeRO-{layout.stage}: {_SHARDED_AT_STAGE[layout.stage]} sharded."
    lines = [
        *_launcher_lines(layout, cluster, title, "DEEPSPEED"),
        "deepspeed_config:  # precision and all ZeRO settings belong in the JSON file; accelerate rejects them here",
        f"  deepspeed_config_file: {json.dumps(str(json_path), ensure_ascii=False)}",
        f"  zero3_init_flag: {json.dumps(layout.stage == 3)}  # true shards each weight as it is loaded",
    ]
    if cluster.nodes > 1:
        lines.append("  deepspeed_multinode_launcher: standard  # one launcher on each node, and no ssh")
    return lines


def deepspeed_config(layout: Layout, cluster: Cluster) -> dict[str, Any]:
    """JSON has no comments, so they go under a top-level key, which DeepSpeed ignores if it does not know it."""
    on_gpu = cluster.device == "cuda"
    offload = {"device": "cpu" if layout.offload else "none"}
    # name: (value, comment)
    zero: dict[str, tuple[Any, str]] = {
        "stage": (layout.stage, "1 shards the optimizer's state, 2 also the gradients, 3 also the weights"),
        "overlap_comm": (on_gpu, "reduce gradients while backward goes on; a CPU has no second stream for it"),
        "reduce_bucket_size": ("auto", "gradient values in one message; auto is hidden_size squared"),
        "offload_optimizer": (offload, "cpu keeps its state in the host's memory, and steps there"),
    }
    if layout.stage < 3:
        zero["allgather_bucket_size"] = (200_000_000, "updated weights in one message")
    else:
        zero |= {
            "offload_param": (offload, "cpu keeps the weights' shards there too"),
            "stage3_prefetch_bucket_size": ("auto", "weights gathered ahead of their use"),
            "stage3_param_persistence_threshold": ("auto", "smaller tensors, such as norms, stay gathered"),
            "stage3_max_reuse_distance": (0, "free each layer after use, even if backward wants it soon"),
            "stage3_gather_16bit_weights_on_model_save": (
                True,
                "without it, Trainer.save_model writes no loadable weights",
            ),
        }
    comments = {"auto": "the trainer fills these in from its own arguments, so the two cannot disagree"}
    comments |= {name: comment for name, (_, comment) in zero.items()}
    config: dict[str, Any] = {
        "_comments": comments,
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto" if on_gpu and cluster.precision == "mixed" else False},
        "zero_optimization": {name: value for name, (value, _) in zero.items()},
    }
    if on_gpu:
        config["fp16"] = {"enabled": True if cluster.precision == "fp16" else "auto"}
    if layout.offload:
        config["zero_force_ds_cpu_optimizer"] = False  # keep the trainer's own optimizer
    return config


def sbatch(world_size: int, cluster: Cluster) -> str:
    gpus = ""
    if cluster.device == "cuda":
        gpus = f"#SBATCH --gpus-per-node={world_size // cluster.nodes}\n"
    return f"""#!/usr/bin/env bash
#SBATCH --job-name=labkit
#SBATCH --nodes={cluster.nodes}
#SBATCH --ntasks-per-node=1
{gpus}#SBATCH --exclusive
#SBATCH --mem=0  # all of each node's memory, which --exclusive alone does not give
#SBATCH --time=04:00:00  # `sbatch --time` outranks this
#SBATCH --signal=TERM@600  # ten minutes before that limit, the run saves and stops; the same command resumes it

# sbatch train.sbatch CONFIG.yaml [-m labkit.expert_sft] --model M --dataset FILE --output-dir DIR --resume
# One launcher runs on each node and starts that node's ranks. Every node must see DIR.
set -euo pipefail
export CONFIG="$1"
shift
[ "${{1:-}}" = -m ] || set -- -m labkit.sft "$@"
MAIN_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_NODE MAIN_PORT=$((20000 + SLURM_JOB_ID % 10000))

# When Slurm sends SIGTERM, this script must stay until the ranks have saved.
trap : TERM
# The single quotes leave SLURM_NODEID to be read on each node.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file "$CONFIG" --machine_rank "$SLURM_NODEID" \\
    --main_process_ip "$MAIN_NODE" --main_process_port "$MAIN_PORT" "$@"' launcher "$@"
"""
