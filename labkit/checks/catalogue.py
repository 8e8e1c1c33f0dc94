"""The list of exercises and their cases."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit import labs
from labkit.errors import UserError, did_you_mean

Examiner = Callable[..., None]


@dataclass(frozen=True)
class Exercise:
    name: str
    lab: str
    examine: Examiner  # (trial, *arguments of the case); raises Wrong
    cases: dict[str, tuple[Any, ...]]  # one point each
    forbidden: tuple[str, ...]  # the modules and packages that would do the exercise for the student; labkit always is
    is_script: bool = False  # the answer is a program, which each case launches
    needs: str | None = None  # an optional library, without which the check is skipped
    small: tuple[Any, ...] | None = (
        None  # the arguments of a tiny case. It earns no point, and is only used to show a mistake
    )


_exercises: dict[str, Exercise] = {}


def exercise(
    cases: dict[str, tuple[Any, ...]],
    *,
    forbidden: tuple[str, ...] = (),
    is_script: bool = False,
    needs: str | None = None,
    small: tuple[Any, ...] | None = None,
) -> Callable[[Examiner], Examiner]:
    """Register a function of a lab's checks as the check of the exercise that has its name."""
    for module in forbidden:
        _require_module(module)

    def register(examine: Examiner) -> Examiner:
        name = examine.__name__
        lab = labs.of_file(examine.__code__.co_filename).number
        if name in _exercises and _exercises[name].lab != lab:
            raise UserError(f"Labs {_exercises[name].lab} and {lab} both have an exercise named {name}: rename one.")
        _exercises[name] = Exercise(name, lab, examine, cases, forbidden, is_script, needs, small)
        return examine

    return register


def _require_module(name: str) -> None:
    """Refuse a forbidden module that does not exist. If it has moved, answers could call it and nobody would notice."""
    library_is_installed = importlib.util.find_spec(name.partition(".")[0]) is not None
    if library_is_installed and importlib.util.find_spec(name) is None:
        raise ValueError(f"{name} is forbidden in a check, but no code lives there: has it moved?")


@functools.cache
def everything() -> dict[str, Exercise]:
    """Import every lab's checks, and return the exercises by name."""
    for lab in labs.everything().values():
        _import_checks(lab)
    return _exercises


def _import_checks(lab: labs.Lab) -> None:
    for path in lab.check_files():
        lab.module(".".join(path.relative_to(lab.folder).with_suffix("").parts))


def find(name: str) -> Exercise:
    """Return the exercise of this name. Importing every lab's checks takes seconds, so its own lab is tried first."""
    if name not in _exercises:
        for lab in labs.everything().values():
            if any(f"def {name}(" in path.read_text(encoding="utf-8") for path in lab.check_files()):
                _import_checks(lab)
    if name in _exercises:
        return _exercises[name]
    if name not in everything():
        raise UserError(f"There is no exercise named {name!r}{did_you_mean(str(name), everything())}.")
    return everything()[name]
