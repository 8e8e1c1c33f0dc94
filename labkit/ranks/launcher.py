"""What a rank learns from the launcher that started it: torchrun, accelerate, or none. Imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys

import psutil

from labkit import processes
from labkit.errors import UserError

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# How long a trainer's rank waits in a collective. NCCL's own 10 minutes are too few while another loads or saves 100 GB.
TIMEOUT_SECONDS = 2 * 60 * 60
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli")


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    """Among the ranks of this node, and so the number of this rank's GPU."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_main_process() -> bool:
    return rank() == 0


def print_on_main(text: str) -> None:
    if is_main_process():
        print(text, flush=True)


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def choose_world_size(asked: int | None) -> int:
    """For a command that runs on a launcher's ranks if there are any, and otherwise starts its own."""
    if not is_launched():
        return asked or 2
    if asked not in (None, world_size()):
        raise UserError(f"--world-size is {asked}, but the launcher started {world_size()} ranks.")
    return world_size()


def end_with_the_launcher() -> None:
    """Call this first. torchrun gives each rank a session of its own, which would outlive it and hold the run's lock."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and not accelerate_options():
        return
    processes.die_with_parent()
    # That is too late if the launcher was killed while Python started. Then the store that it served is gone too.
    if flag("TORCHELASTIC_USE_AGENT_STORE"):
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=10).close()
        except ConnectionRefusedError:
            raise UserError("The launcher has gone.") from None


def stay_on_this_machine() -> None:
    """Bind gloo and NCCL to loopback, unless the launcher's variables say that there are several nodes."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) == world_size():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)


def run_as_plain_process() -> None:
    """For the only rank of a DDP launch. It has nobody to average with, and DDP's buckets would only cost it memory."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)


def keep_to_one_card() -> None:
    """For a process that is no rank of a group. With several cards in sight, the Trainer would try DataParallel."""
    if not is_launched():
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def accelerate_options() -> dict[str, str]:
    """The options of the `accelerate launch` that started this process, if one did.

    Private API: accelerate does not tell its ranks which config file it read, so we read its command line.
    """
    command: list[str] = []
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline()
    is_accelerate = any(os.path.basename(word) in _ACCELERATE for word in command[:4])
    if "ACCELERATE_MIXED_PRECISION" not in os.environ or not is_accelerate:
        return {}
    words = []
    for word in command:
        words += word.split("=", 1) if word.startswith("--") else [word]
    return {name[2:].replace("-", "_"): value for name, value in itertools.pairwise(words) if name.startswith("--")}
