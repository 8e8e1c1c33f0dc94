"""Find the user's own lines in a stack, and show them as the notebook numbers them."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable

from labkit import labs
from labkit.ranks.ledger import Frame

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    str(labs.FOLDER) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
    "<string>",
)
_DUMPED_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')


@functools.cache
def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def users_frames(stack: Iterable[Frame]) -> list[Frame]:
    return [frame for frame in stack if is_users(frame.file)]


def current_users_frames() -> list[Frame]:
    """Return the user's own frames of the calling stack, outermost first."""
    stack = []
    frame = inspect.currentframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            stack.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]


def parse_dump(text: str) -> list[Frame]:
    """Return the main thread's frames, outermost first, from faulthandler's output. It lists that thread last."""
    last_thread = text.rpartition("(most recent call first):")[2]
    found = (_DUMPED_FRAME.fullmatch(line) for line in last_thread.splitlines())
    return [Frame(m[1], int(m[2]), m[3]) for m in found if m][::-1]


def is_cell(file: str) -> bool:
    return "ipykernel_" in file


def text_of(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def show(frame: Frame) -> str:
    """Describe a frame, for example as `Cell In[4], line 3, in train: loss.backward()`."""
    if is_cell(frame.file):
        place = _cell_name(frame.file) or "Your code"
    else:
        place = _cell_name(frame.file) or os.path.basename(frame.file)
    location = f"{place}, line {frame.line}, in {frame.function}"
    text = text_of(frame)
    return f"{location}: {text}" if text else location


def _cell_name(file: str) -> str | None:
    """Private API: only IPython's compiler knows which cell a temporary file name stands for."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    words = shell.compile.format_code_name(file) if shell else None
    return " ".join(words) if words else None


def guards(frame: Frame) -> set[tuple[int, str]]:
    """Return the branches and loop bodies that hold this line. They are the ways in which a rank could skip it."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.file)))
    except (SyntaxError, ValueError):
        return set()
    return {
        (node.lineno, part)
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.For | ast.While)
        for part, block in (("body", node.body), ("else", node.orelse))
        if block and block[0].lineno <= frame.line <= (block[-1].end_lineno or 0)
    }
