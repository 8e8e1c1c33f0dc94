"""Execute a notebook with papermill, in a kernel of this environment."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from labkit import files, processes

_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
logging.getLogger("papermill").setLevel(logging.CRITICAL)  # we report failures ourselves


class Kernel(AsyncKernelManager):
    """A kernel of this Python, whatever other kernels are installed. It talks over socket files, and opens no port."""

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
        return KernelSpec(argv=[*command, "--HistoryManager.enabled=False"], language="python", display_name="labkit")

    @property
    def pid(self) -> int | None:
        return getattr(self.provisioner, "pid", None)

    def end(self) -> None:
        if self.pid:
            processes.end_tree(self.pid)


@dataclass
class Run:
    notebook: Any  # with its outputs
    problem: str | None = None  # why it stopped early
    kernel_died: bool = False


def execute(
    notebook: Any,
    folder: Path,
    *,
    parameters: dict[str, Any] | None = None,
    kernel: Kernel | None = None,
    on_cell: Callable[[int], None] = lambda index: None,
    **options: Any,
) -> Run:
    """Run a notebook, with `folder` as its working directory. `options` go to nbclient."""
    kernel = kernel or Kernel()
    run = Run(notebook)

    def keep(notebook: Any) -> None:
        # papermill fills in this copy as it goes. Saving it to a file after every cell would cost more than the cells.
        run.notebook = notebook

    with tempfile.TemporaryDirectory(prefix="labkit-", dir=files.folder_for_sockets()) as scratch:
        kernel.transport = "ipc"
        kernel.ip = f"{scratch}/k"
        kernel.connection_file = f"{scratch}/kernel.json"
        try:
            papermill.execute_notebook(
                notebook,
                None,
                parameters or None,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                autosave_cell_every=0,
                start_timeout=600,
                km=kernel,
                resources={"metadata": {"path": str(folder)}},
                on_notebook_start=keep,
                on_cell_start=lambda cell, cell_index: on_cell(cell_index),
                **options,
            )
        except papermill.PapermillExecutionError as error:
            first_line = _ANSI_COLOUR.sub("", error.evalue).partition("\n")[0]
            run.problem = f"cell {error.exec_count} raised {error.ename}: {first_line}"[:300]
        except CellTimeoutError:
            run.problem = "a cell ran out of time"
        except DeadKernelError:
            run.problem = "the kernel died"
            run.kernel_died = True
        finally:
            kernel.end()
            with contextlib.suppress(Exception):
                kernel.provisioner.process.wait()  # type: ignore[union-attr]
                kernel.context.destroy(linger=0)
    if not run.problem and not options.get("allow_errors"):
        run.problem = _early_exit(run.notebook)
    return run


def _early_exit(notebook: Any) -> str | None:
    """Say which cell called sys.exit, if one did. papermill counts such a run as a success."""
    for cell in notebook.cells:
        if any(output.get("ename") == "SystemExit" for output in cell.get("outputs", ())):
            return f"cell {cell.execution_count} called sys.exit, so the cells after it did not run"
    return None
