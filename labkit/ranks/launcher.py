"""Read what the launcher (torchrun or accelerate) has told this rank. This module imports no torch."""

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
# How long a trainer's rank waits in a collective. NCCL's default of 10 minutes is too short while another rank loads
# or saves 100 GB.
TIMEOUT_SECONDS = 2 * 60 * 60
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli")


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    """Return this rank's number among the ranks of its node. That is also the number of its GPU."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_main_process() -> bool:
    return rank() == 0


def print_on_main(text: str) -> None:
    if is_main_process():
        print(text, flush=True)


def flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def choose_world_size(asked: int | None) -> int:
    """Return the launcher's world size if there is a launcher, and otherwise the number of ranks to start."""
    if not is_launched():
        return asked or 2
    if asked not in (None, world_size()):
        raise UserError(f"--world-size is {asked}, but the launcher started {world_size()} ranks.")
    return world_size()


def end_with_the_launcher() -> None:
    """Make this rank end when its launcher does. Call this before anything else.

    torchrun starts each rank in a session of its own. Without this call, a rank would outlive a killed launcher, and
    would go on holding the lock of the run's folder.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ and not accelerate_options():
        return
    processes.die_with_parent()
    # The launcher may have been killed before that call, while Python started. Its store then refuses connections.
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
    """Forget the launcher's variables, so that the only rank of a DDP launch trains without DDP.

    A single rank has no gradients to average, and DDP's buckets would only cost memory.
    """
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)


def keep_to_one_card() -> None:
    """Let a process that has no launcher see only one GPU. With several, the Trainer would use DataParallel."""
    if not is_launched():
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def accelerate_options() -> dict[str, str]:
    """Return the options of the `accelerate launch` that started this process, or nothing if none did.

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
