"""The module paths that notebooks of earlier releases import. Students' answered copies must go on running.

Each is an alias with no code of its own. Nothing in labkit or in today's notebooks may use one.
"""

from __future__ import annotations

import importlib
import operator
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# old path: (the module that now holds its names, {a name that has changed: what it is now})
ALIASES: dict[str, tuple[str, dict[str, str]]] = {
    # 0.1.0
    "labkit.planner.trace": ("labkit.trace", {}),
    "labkit.training.answers": ("labkit.models.generation", {}),
    "labkit.training.models": ("labkit.models.loading", {}),
    "labkit.training.tiny": ("labkit.models.tiny", {}),
    "labkit.training.libraries": ("labkit.parallel.sharding", {}),
    "labkit.training.runs": ("labkit.training.folders", {"latest": "latest_run"}),
    "labkit.training.orders": (
        "labkit.data.builtin",
        {"training": "training_examples", "held_out": "held_out_examples"},
    ),
    "labkit.training.experts.dispatch": ("labkit.parallel.expert_parallel", {"layout": "group_by_expert"}),
    "labkit.training.experts.kernels": ("labkit.parallel.kernels", {"Loop": "LoopKernel", "Grouped": "GroupedKernel"}),
    "labkit.training.experts.mesh": (
        "labkit.parallel.expert_parallel",
        {"Mesh": "ExpertMesh", "build": "ExpertMesh.build"},
    ),
    "labkit.training.experts.rungs": ("labkit.kernel_support", {"Rung": "KernelChoice", "machine": "this_machine"}),
}
PACKAGES = ("labkit.training.experts",)  # these exist only to hold aliases


class _AliasImporter:
    """A finder and a loader, as `importlib` defines them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in ALIASES or name in PACKAGES:
            return ModuleSpec(name, self, is_package=name in PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary, empty module."""

    def exec_module(self, alias: ModuleType) -> None:
        if alias.__name__ in PACKAGES:
            return
        home, renamed = ALIASES[alias.__name__]
        module = importlib.import_module(home)
        for name, value in vars(module).items():
            if not name.startswith("_"):
                setattr(alias, name, value)
        for old_name, new_name in renamed.items():
            setattr(alias, old_name, operator.attrgetter(new_name)(module))


def install() -> None:
    sys.meta_path.append(_AliasImporter())
