"""Run one rank, from the moment that it is forked until it has written its result."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from labkit.ranks import devices, launcher, pickling
from labkit.ranks.faults import errno_of
from labkit.ranks.ledger import Event, listeners


def run(folder: Path, rank: int, line: socket.socket) -> None:
    """Run the job that `folder` describes. `line` is the socket to the caller."""
    spec = json.loads((folder / "spec.json").read_text())
    ledger = os.open(folder / f"{rank}.ledger", os.O_WRONLY | os.O_APPEND)
    dumps = os.open(folder / f"{rank}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(dumps)
    faulthandler.register(signal.SIGUSR1, dumps)

    def write(event: Event) -> None:
        os.write(ledger, json.dumps(event).encode() + b"\n")

    outcome: Event = {"event": "returned"}
    try:
        _copy_callers_environment(spec, rank)
        if spec["join"]:
            _join_group(folder, spec, rank)
        listeners[write] = spec["timed"]
        function, args = pickle.loads((folder / "work.pickle").read_bytes())
        result = function(rank, spec["world_size"], *args)
        data = result if spec["raw"] else pickling.pack(result, "The value that the rank returned")[0]
        (folder / f"{rank}.result").write_bytes(data)
    except BaseException as error:
        outcome = {
            "event": "raised",
            "type": type(error).__name__,
            "message": _message_of(error)[:4000],
            "stack": [(f.filename, f.lineno, f.name) for f in traceback.extract_tb(error.__traceback__)],
            "time": time.monotonic(),
            "errno": errno_of(error),
        }
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    write(outcome)
    line.sendall(b"wake 0\n")
    # Stay until the caller ends the job. Leaving would break the others' connections, and they would fail too.
    line.recv(1)


def _message_of(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.text:
        return f"{error}\n    {error.text.strip()}"
    return str(error)


def _copy_callers_environment(spec: dict[str, Any], rank: int) -> None:
    """Take the caller's folder, path and variables, and a new random state. The fork server's are out of date."""
    os.chdir(spec["cwd"])
    sys.path[:] = spec["path"]
    os.environ.clear()
    os.environ.update(spec["env"])
    size = str(spec["world_size"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS=str(spec["threads"]))
    launcher.stay_on_this_machine()
    if spec["backend"] == "gloo":
        devices.keep_fsdp_off_other_devices()
    torch.default_generator.seed()
    np.random.seed()
    torch.set_num_threads(spec["threads"])


def _join_group(folder: Path, spec: dict[str, Any], rank: int) -> None:
    device = None
    if spec["backend"] == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    dist.init_process_group(
        spec["backend"],
        store=dist.FileStore(str(folder / "store"), spec["world_size"]),
        rank=rank,
        world_size=spec["world_size"],
        timeout=timedelta(days=7),  # The caller enforces the time limit, because it can say which rank is late.
        device_id=device,
    )
