"""Start JupyterLab on a student's folder, set up for the course."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit import files
from labkit.classroom import start_page

HOST = "127.0.0.1"
LAST_PORT = ".labkit-port"  # the file in the student's folder that remembers the port
_SETTINGS = Path(__file__).with_name("jupyter_settings")  # defaults, which the student's own settings override


def running_at(folder: Path) -> str | None:
    """Return the address of a server that has this folder open already. Two would overwrite each other's saves."""
    from jupyter_server.serverapp import list_running_servers

    for server in list_running_servers():
        if Path(server["root_dir"]).resolve() == folder.resolve():
            return f"{server['url']}lab?token={server['token']}"
    return None


def port_for(folder: Path) -> int:
    """Return last time's port if it is free, so that a tab that is still open can save. Otherwise pick another."""
    port = None
    with contextlib.suppress(OSError, ValueError, OverflowError):
        port = _take(int((folder / LAST_PORT).read_text()))
    port = port or _take(0)
    files.write_atomic(folder / LAST_PORT, f"{port}\n")
    return port


def _take(port: int) -> int:
    """Return the port if it is free, and raise OSError if it is not. For 0, return any free port."""
    with socket.create_server((HOST, port)) as listener:
        return listener.getsockname()[1]


def command(folder: Path, users_options: Sequence[str]) -> list[str]:
    """Return the command that starts JupyterLab. An option that the user gives replaces ours."""
    given = {option.partition("=")[0] for option in users_options}
    ours = {
        "--ip": HOST,
        "--notebook-dir": str(folder.resolve()),
        "--LabApp.default_url": f"/lab/tree/{start_page.NAME}",
        "--LabApp.app_settings_dir": str(_SETTINGS),
        "--FileContentsManager.post_save_hook": f"{start_page.__name__}.after_save",
    }
    if "--port" not in given:
        ours["--port"] = str(port_for(folder))
    options = [f"{name}={value}" for name, value in ours.items() if name not in given]
    if os.geteuid() == 0 and "--allow-root" not in given:
        options.append("--allow-root")
    return [sys.executable, "-m", "jupyterlab", *options, *users_options]


def become(folder: Path, users_options: Sequence[str]) -> None:
    """Replace this process with JupyterLab. Its terminals find labkit, even if the environment is not activated."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    sys.stdout.flush()
    os.execve(sys.executable, command(folder, users_options), {**os.environ, "PATH": path})
