"""Write the accelerate, DeepSpeed and Slurm files for a `Layout`, with a comment on every setting."""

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
from labkit.options import SWITCH, Choice, Options, Text, Whole, option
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


@dataclass(frozen=True)
class Request(Options):
    """The options of `labkit configs` and of `write`."""

    processes: int = option(2, Whole(1, 100_000), "The ranks of all nodes together.")
    device: str = option("auto", Choice("auto", "cpu", "cuda"), "auto means cuda if each rank can have a card here.")
    nodes: int = option(1, Whole(1), "With more than 1 node, train.sbatch is written too.")
    shard_size: int | None = option(
        None, Whole(1), "Under HSDP, the ranks that share one copy.", default_help="a node, or half of the ranks"
    )
    tp_size: int = option(1, Whole(1), "Above 1, also write tp.yaml: a TP group of this size, and FSDP2 over the rest.")
    reshard: bool = option(True, SWITCH, "FSDP2 frees each layer after forward, and gathers it again for backward.")
    offload: bool = option(False, SWITCH, "Keep all that is sharded in the host's memory.")
    gpu: str | None = option(None, Text("CARD"), "The card that will train, such as T4.", default_help="this machine's")
    precision: str | None = option(
        None, Choice("mixed", "fp16"), "The precision on GPUs.", default_help="mixed, or fp16 if the card has no bf16"
    )


def write(folder: str | Path, **options: Any) -> dict[str, Path]:
    """Write every config into the folder, and return each YAML file's path by its strategy. Edited files are kept.

    `options` are the fields of `Request`. A YAML file names its DeepSpeed file by way of `folder`, as it is given.
    """
    folder = Path(folder)
    asked = Request(**options)
    if asked.processes % asked.nodes:
        raise UserError(
            f"{asked.processes} processes, counted over all nodes, do not divide among {asked.nodes} nodes."
        )
    device = asked.device
    if device == "auto":
        is_for_cards = asked.gpu or asked.precision or machine.card_count() * asked.nodes >= asked.processes
        device = "cuda" if is_for_cards else "cpu"
    cluster = Cluster(device, asked.nodes, _precision(device, asked.gpu, asked.precision))
    layouts = _layouts(asked)
    if asked.tp_size > 1:
        layouts.append(_preset("fsdp2", asked, tp_size=asked.tp_size))
        rules.require(rules.Job(layout=layouts[-1], precision=cluster.precision))

    contents = {f"{layout.config_name}.yaml": accelerate_config(layout, cluster, folder) for layout in layouts}
    for layout in layouts:
        if layout.uses_deepspeed:
            contents[f"{layout.name}.json"] = json.dumps(deepspeed_config(layout, cluster), indent=2) + "\n"
    if asked.nodes > 1:
        contents["train.sbatch"] = sbatch(asked.processes, cluster)

    for name, outcome in files.write_unless_edited(folder, contents).items():
        if outcome == "kept":
            print(f"Kept your edited {name}. Delete it to get a new one.")
    return {layout.config_name: folder / f"{layout.config_name}.yaml" for layout in layouts}


def _precision(device: str, gpu: str | None, asked: str | None) -> str:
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


def _preset(strategy: str, asked: Request, **sizes: Any) -> Layout:
    return Layout.preset(strategy, asked.processes, reshard=asked.reshard, offload=asked.offload, **sizes)


def _layouts(asked: Request) -> list[Layout]:
    """Return a layout for each data-parallel strategy that these ranks allow."""
    shard_size = asked.shard_size
    ranks_per_node = asked.processes // asked.nodes
    if shard_size is None and asked.nodes > 1 and ranks_per_node > 1:
        shard_size = ranks_per_node  # the frequent traffic then stays inside each node
    hsdp = _preset("hsdp", asked, shard_size=shard_size)

    layouts = [Layout.preset("ddp", asked.processes), _preset("fsdp2", asked)]
    if hsdp.replicas > 1 and hsdp.shards > 1:
        layouts.append(hsdp)
    return layouts + [_preset(strategy, asked) for strategy in ("zero1", "zero2", "zero3")]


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
    """Return the lines that say how the ranks start and find each other."""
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
        "  fsdp_cpu_ram_efficient_loading: true  # one rank reads the weights and sends each rank its shards",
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
    """Return the DeepSpeed config. JSON has no comments, so ours go under a top-level key that DeepSpeed ignores."""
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
