"""Tell a fault of the grading machine from a student's mistake, so that a fault never gives a student a zero."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from nbformat.v4 import new_code_cell, new_notebook

from labkit.checks.verdicts import DOUBTFUL, Verdict
from labkit.classroom import reading
from labkit.classroom.grading import execution
from labkit.ranks import job


class MachineFault(Exception):
    """The notebook could not be graded, through no fault of its own."""


def may_be_the_machines(verdicts: Iterable[Verdict]) -> bool:
    """Return whether the machine may have caused a failure. Raise MachineFault if it certainly has."""
    failures = [case for verdict in verdicts for case in verdict.failures]
    for case in failures:
        if case.kind == "machine":
            raise MachineFault(case.hint.partition("\n")[0])
    return any(case.kind in DOUBTFUL for case in failures)


def require_sound_machine() -> None:
    """Run a control: a notebook and two ranks that are known to be right. Raise MachineFault if it fails."""
    notebook = new_notebook(cells=[new_code_cell("print(6 * 7)")], metadata={"kernelspec": reading.KERNEL})
    quiet: dict[str, Any] = {"timeout": 600, "raw": True, "capture": lambda text: None}
    try:
        (raw,) = job.run(execution.run, (notebook, [], 60), world_size=1, join=False, **quiet)
        job.run(_meet, (), world_size=2, **quiet)
    except Exception as error:
        raise MachineFault(str(error).partition("\n")[0]) from None
    if json.loads(raw)["cells"][0]["text"] != "42\n":
        raise MachineFault("a kernel cannot run")


def _meet(rank: int, world_size: int) -> bytes:
    import torch.distributed as dist

    dist.barrier()
    return b""
