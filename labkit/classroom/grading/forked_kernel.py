"""Fork a Jupyter kernel from a process that has imported torch already. That saves seconds for each student."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from jupyter_client.provisioning import LocalProvisioner

from labkit import processes
from labkit.classroom.kernels import Kernel

MEMORY = 2_000_000_000  # bytes that the student's code may take in the kernel


class _Child:
    """A forked process, with the part of `subprocess.Popen`'s interface that jupyter_client uses."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(0)

    def send_signal(self, number: int = signal.SIGKILL) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    kill = terminate = send_signal


def fork() -> Kernel:
    """Fork a kernel, which waits until papermill starts it. Call this before any thread or socket exists."""
    listen, tell = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(tell)
            processes.die_with_parent()
            if connection_file := os.read(listen, 4096).decode():
                processes.limit(MEMORY)
                sys.path.append(os.getcwd())  # for modules that the notebook writes
                IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False", "--quiet"])
        finally:
            os._exit(0)
    os.close(listen)
    return _kernel_manager(pid, tell)


def _kernel_manager(pid: int, tell: int) -> Kernel:
    """Private API: jupyter_client cannot adopt a running process, so we set its provisioner's fields ourselves."""
    kernel = Kernel()

    class Provisioner(LocalProvisioner):
        async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> Any:
            os.write(tell, kernel.connection_file.encode())
            self.process, self.pid = _Child(pid), pid  # type: ignore[assignment]
            return self.connection_info

    kernel.provisioner = Provisioner(kernel_id="forked", kernel_spec=kernel.kernel_spec, parent=kernel)
    return kernel
