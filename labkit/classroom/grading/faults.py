"""Tell a fault of the grading machine from one of the student's, so that ours never becomes their zero."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from nbformat.v4 import new_code_cell, new_notebook

from labkit.checks.verdicts import Verdict
from labkit.classroom import reading
from labkit.classroom.grading import execution
from labkit.ranks import job

NOT_RUN = "The notebook could not be run to its end"
# No answer can cause these: the size of its files is limited, and a check's own code runs none of the answer's.
_CERTAIN = re.compile(
    r"No space left on device|Disk quota exceeded|Read-only file system|Input/output error|open files in system"
    r"|(?<=does not have the form asked for \()(OS|Import|ModuleNotFound|Memory|Permission|BlockingIO)Error.*"
)
# An answer can cause these, and so can a machine that is short of something.
_DOUBTFUL = re.compile(
    rf"{NOT_RUN}.*|ended the process that starts ranks|SIGKILL|crashed the kernel|Too many open files"
    r"|Resource temporarily unavailable|can't start new thread|Address already in use|Cannot assign requested address"
    r"|Connection (refused|reset|closed)|Unable to find address|AF_UNIX path too long|File name too long"
)


class MachineFault(Exception):
    """The notebook could not be graded, through no fault of its own."""


def suspicion(verdicts: Iterable[Verdict]) -> str | None:
    """A failure that may be the machine's. Raises where it surely is."""
    hints = "\n".join(case.hint for verdict in verdicts for case in verdict.cases if not case.passed)
    if found := _CERTAIN.search(hints):
        raise MachineFault(found[0])
    found = _DOUBTFUL.search(hints)
    return found[0] if found else None


def require_sound_machine() -> None:
    """The control: a notebook and two ranks that are known to be right."""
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
