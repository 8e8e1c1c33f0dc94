"""The list of exercises and their cases."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.errors import UserError, did_you_mean

Examiner = Callable[..., None]


@dataclass(frozen=True)
class Exercise:
    name: str
    lab: str
    examine: Examiner  # (trial, *arguments of the case); raises Wrong
    cases: dict[str, tuple[Any, ...]]  # one point each
    forbidden: tuple[str, ...]  # parts of the paths of library files that would do the exercise for the student


_exercises: dict[str, Exercise] = {}


def exercise(cases: dict[str, tuple[Any, ...]], *, forbidden: tuple[str, ...] = ()) -> Callable[[Examiner], Examiner]:
    """Register a function of the module `labNN` as the check of the exercise that has its name."""

    def register(examine: Examiner) -> Examiner:
        name, lab = examine.__name__, examine.__module__.rpartition(".lab")[2]
        if name in _exercises and _exercises[name].lab != lab:
            raise ValueError(f"labs {_exercises[name].lab} and {lab} both have an exercise named {name}")
        _exercises[name] = Exercise(name, lab, examine, cases, forbidden)
        return examine

    return register


@functools.cache
def everything() -> dict[str, Exercise]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("lab"):
            importlib.import_module(f"{__package__}.{module.name}")
    return _exercises


def find(name: str) -> Exercise:
    if name not in everything():
        raise UserError(f"There is no exercise named {name!r}{did_you_mean(str(name), everything())}.")
    return everything()[name]
