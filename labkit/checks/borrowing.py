"""Notice when an answer lets labkit do its work, or the library that the exercise asks the student to imitate."""

from __future__ import annotations

import ast
import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from labkit.checks.compare import Wrong
from labkit.ranks import source

# These run beside every answer: they hand it its inputs, and count what it holds and sends.
_OBSERVERS = ("labkit.checks.", "labkit.labs.", "labkit.ranks.")
_HARMLESS = ("labkit.ranks.api.device", "labkit.ranks.recording.span")


@contextlib.contextmanager
def refused(forbidden: tuple[str, ...]) -> Iterator[None]:
    """Fail the case if the block calls a function of labkit or of a `forbidden` module, whatever else went wrong."""
    borrowed: list[str] = []
    prefixes = tuple(f"{name}." for name in ("labkit", *forbidden))  # with the dot, peft does not cover peft_notes

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or borrowed:
            return
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(prefixes) and _is_borrowed(module, frame):
            borrowed.append(module + frame.f_code.co_qualname)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        _refuse(borrowed)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let a check itself call labkit or a forbidden library, inside a rank."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def _is_borrowed(module: str, frame: FrameType) -> bool:
    name = frame.f_code.co_qualname
    if module.startswith(_OBSERVERS):
        is_handed_to_the_answer = "." in name  # a callback, a hook, or a method of a model
        is_called_by_the_answer = frame.f_back is not None and source.is_users(frame.f_back.f_code.co_filename)
        if is_handed_to_the_answer or not is_called_by_the_answer or module + name in _HARMLESS:
            return False
    return not _is_lookup(frame)


def _is_lookup(frame: FrameType) -> bool:
    """Tell whether this call only serves an import or an attribute lookup.

    Those can run a library that nobody calls.
    """
    stack = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return any(
        code.co_name.startswith("__getattr") or code.co_filename.startswith("<frozen importlib") for code in stack
    )


def refuse_in_script(text: str) -> None:
    """Fail the case if the script imports labkit. Watching every call of a whole trainer would take too long."""
    found = []
    with contextlib.suppress(SyntaxError, ValueError):  # launching it will give the better message
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                found += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
                is_import = any(word in ast.unparse(node.func) for word in ("import", "run_module"))
                found += [str(node.args[0].value)] if is_import else []
    _refuse([name for name in found if name.partition(".")[0] == "labkit"])


def _refuse(borrowed: list[str]) -> None:
    if not borrowed:
        return
    if borrowed[0].startswith("labkit"):
        raise Wrong(f"Your answer calls {borrowed[0]}. Build it without labkit, as you would have to at work.")
    raise Wrong(f"Your answer calls {borrowed[0]}. That is the library's own version: build it yourself.")
