"""Confine a grading process, and so everything that it starts, with Linux's Landlock and namespaces.

Landlock limits the files that a process can open, and the processes that it can signal. New namespaces give the
process a network of its own, which has only the loopback interface. Neither needs root, and neither can be undone.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import py_landlock
from py_landlock import AccessFs

import labkit
from labkit import labs

SHARED_MEMORY = Path("/dev/shm")  # Python's locks between processes and torch's data loaders need it.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/nix/store", "/etc", "/proc", "/sys")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
_EVERYTHING = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.IOCTL_DEV)
# Landlock has gained these rules over time. Each stands with the version of Landlock that brought it.
_LATER_RULES = {
    3: "Student code could empty your files, although it could not read them: preventing that needs Linux 6.2.",
    6: "Student code could send signals to your other processes: preventing that needs Linux 6.12.",
}
_OPEN_NETWORK = (
    "Student code could use the network, because this system does not allow user namespaces. "
    "The container recipe in docs/grading.md prevents that."
)

# These numbers are from Linux's headers. Python 3.11 has no names for them.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def landlock_version() -> int:
    """Return the version of this system's Landlock, or 0 if it has none."""
    try:
        return py_landlock.get_abi_version()
    except py_landlock.LandlockError:
        return 0


def enter(scratch: Path, private: Sequence[Path]) -> list[str]:
    """Confine this process, which must have only one thread. Return a sentence on each limit that is not enforced.

    The process can then write only in `scratch`. It cannot read a `private` path, even one inside a library's folder.
    """
    gaps = [sentence for version, sentence in _LATER_RULES.items() if landlock_version() < version]
    readable = [*_libraries(private), *_course_files()]
    if _namespaces_are_allowed():
        _enter_namespaces(needed=[scratch, *readable])
    else:
        gaps.append(_OPEN_NETWORK)

    # Landlock's own rules for the network go by port, so they cannot tell a rank from another host.
    rules = py_landlock.Landlock(strict=False).allow_all_network()
    for path in readable:
        rules.add_path_rule(path, access=_READ_FILE | AccessFs.READ_DIR if path.is_dir() else _READ_FILE)
    rules.add_path_rule(labs.FOLDER, access=AccessFs.READ_DIR)  # Python lists a folder before it imports from it.
    rules.add_path_rule(*_DEVICES, access=AccessFs.READ_FILE | AccessFs.WRITE_FILE)
    rules.add_path_rule(*filter(Path.exists, [scratch, SHARED_MEMORY]), access=_EVERYTHING)
    rules.apply()
    return gaps


def _course_files() -> list[Path]:
    """Return the files that every student has: the checks and the unanswered notebooks."""
    found = labs.common_check_files()
    for lab in labs.everything().values():
        found += [lab.notebook, *lab.check_files()]
    return [path for path in found if path.exists()]


def _libraries(private: Sequence[Path]) -> list[Path]:
    """Return the folders of the system, of Python and of its libraries, without anything that is private."""
    hidden = {path.resolve() for path in [*private, *_secrets_in_etc()]}
    package = Path(labkit.__file__).parent.resolve()
    if labs.ROOT.resolve() != package:  # This is a clone of the course. It is on Python's path, and holds the answers.
        hidden |= {labs.ROOT.resolve(), labs.FOLDER.resolve()}

    python = [sys.prefix, sys.base_prefix, sys.executable, f"{sys.prefix}/pyvenv.cfg", *sys.path]
    names = [*_SYSTEM, *python, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    roots = {Path(name).resolve() for name in names if os.path.isabs(name) and os.path.exists(name)} | {package}
    for name in os.environ.get("PATH", "").split(":"):  # DeepSpeed looks for compilers when it is imported.
        folder = Path(name).resolve()
        if os.path.isabs(name) and os.path.isdir(name) and not hidden.intersection(folder.parents):
            roots.add(folder)
    return [path for root in sorted(roots) for path in _without(root, hidden)]


def _secrets_in_etc() -> list[Path]:
    """Return the settings that only some users may read, such as the passwords. The grader may be running as root."""
    return [path for path in Path("/etc").rglob("*") if not _is_public(path)]


def _is_public(path: Path) -> bool:
    try:
        return bool(path.lstat().st_mode & stat.S_IROTH)
    except OSError:
        return False


def _without(root: Path, hidden: set[Path]) -> Iterator[Path]:
    """Yield paths that together cover `root`, apart from the hidden paths. Landlock can allow a path, but not deny one."""
    if root in hidden:
        return
    inside = {path for path in hidden if path.is_relative_to(root)}
    if not inside:
        yield root
    elif os.access(root, os.R_OK):
        for child in root.iterdir():
            if not child.is_symlink():
                yield from _without(child, inside)


def _namespaces_are_allowed() -> bool:
    """Try the namespaces in a child first. A system may allow the first step, which cannot be undone, but not the rest."""
    child = os.fork()
    if child == 0:
        try:
            _enter_namespaces(needed=[])
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _enter_namespaces(needed: list[Path]) -> None:
    """Give this process its own network and its own shared memory, and hide the sockets of the system's services."""
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.getuid(), os.getgid()
    _require_success(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET | _CLONE_NEWNS))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    for folder in (SHARED_MEMORY, Path("/run")):
        if folder.is_dir() and not any(path.resolve().is_relative_to(folder) for path in needed):
            _require_success(libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=2g"))


def _require_success(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
