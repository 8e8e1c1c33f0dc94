"""Execute a notebook with papermill, in a kernel of this environment."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from labkit import files, processes

DIED = "the kernel died"
logging.getLogger("papermill").setLevel(logging.CRITICAL)  # we report failures ourselves


class Kernel(AsyncKernelManager):
    """Runs this Python, whatever kernels are installed, and talks over socket files, not ports."""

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


def execute(
    notebook: Any,
    folder: Path,
    *,
    parameters: dict[str, Any] | None = None,
    kernel: Kernel | None = None,
    on_cell: Callable[[int], None] = lambda index: None,
    **options: Any,
) -> tuple[Any, str | None]:
    """The notebook with its outputs, and why it stopped early, if it did. `options` go to nbclient."""
    kernel = kernel or Kernel()
    problem = None
    # papermill reads braces in a file name as parameters, so it gets a name of our own.
    with tempfile.TemporaryDirectory(prefix="labkit-", dir=files.folder_for_sockets()) as scratch:
        output = Path(scratch) / "run.ipynb"
        kernel.transport, kernel.ip = "ipc", f"{scratch}/k"
        kernel.connection_file = f"{scratch}/kernel.json"
        try:
            papermill.execute_notebook(
                notebook,
                output,
                parameters or None,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                autosave_cell_every=0,
                start_timeout=600,
                km=kernel,
                resources={"metadata": {"path": str(folder)}},
                on_cell_start=lambda cell, cell_index: on_cell(cell_index),
                **options,
            )
        except papermill.PapermillExecutionError as error:
            problem = f"cell {error.exec_count} raised {error.ename}: {error.evalue}"
        except CellTimeoutError:
            problem = "a cell ran out of time"
        except DeadKernelError:
            problem = DIED
        finally:
            kernel.end()
            with contextlib.suppress(Exception):
                kernel.provisioner.process.wait()  # type: ignore[union-attr]
                kernel.context.destroy(linger=0)
        done = nbformat.read(output, as_version=4)
    exits = [c for c in done.cells for o in c.get("outputs", ()) if o.get("ename") == "SystemExit"]
    if exits and not problem and not options.get("allow_errors"):  # papermill calls this a success
        problem = f"cell {exits[0].execution_count} called sys.exit, so the cells after it did not run"
    return done, problem and re.sub(r"\x1b\[[0-9;]*m", "", problem).partition("\n")[0][:300]
