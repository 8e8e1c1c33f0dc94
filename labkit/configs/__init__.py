"""Write accelerate's launch files, with a comment on every setting."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from labkit import handouts
from labkit.errors import UserError


def ddp(processes: int, device: str) -> str:
    """The text of an accelerate config for DistributedDataParallel on one machine."""
    lines = [
        "# Data parallel: every rank holds the whole model, and gradients are averaged.",
        "compute_environment: LOCAL_MACHINE",
    ]
    if processes == 1:
        lines += ["distributed_type: 'NO'  # one process has nobody to average with"]
    elif device == "cpu":
        lines += ["distributed_type: MULTI_GPU  # on CPUs too: MULTI_CPU needs MPI, and without it runs one process"]
    else:
        lines += ["distributed_type: MULTI_GPU"]
    lines += [f"num_processes: {processes}  # the world size", "num_machines: 1"]
    if device == "cpu":
        lines += ["mixed_precision: 'no'  # most CPUs are slower in bf16 than in fp32"]
        lines += ["gpu_ids: '-1,-1'  # hide any GPU, so that the ranks use the CPU"]
    else:
        lines += ["mixed_precision: bf16  # compute in bf16, keep the weights in fp32"]
    if metadata.entry_points(group="torchrun.handlers", name="loopback"):
        lines += ["mpirun_config:  # no MPI is used: accelerate passes on rdzv_backend only from a section"]
        lines += ["  rdzv_backend: loopback  # where the ranks meet: closed to other machines"]
        lines += ["  rdzv_endpoint: 127.0.0.1:0"]
    lines += ["main_process_port: 0  # any free port, so that two runs do not collide"]
    return "\n".join(lines) + "\n"


def write(folder: str | Path, *, processes: int = 2, device: str = "auto") -> dict[str, Path]:
    """Write `ddp.yaml` into the folder and return its path under "ddp". An edited file is left as it is."""
    if processes < 1:
        raise UserError(f"A run needs at least 1 process, not {processes}.")
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not {device!r}.")
    if device == "auto":
        import torch

        device = "cuda" if torch.cuda.device_count() >= processes else "cpu"
    for name, outcome in handouts.hand_out(Path(folder), {"ddp.yaml": ddp(processes, device)}).items():
        if outcome == "kept":
            print(f"Kept your edited {name}. Delete it to get a new one.")
    return {"ddp": Path(folder) / "ddp.yaml"}
