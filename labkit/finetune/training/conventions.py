"""How a run prepares its rows. A resumed run keeps the conventions that it began with, and so stays on its curve."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Conventions:
    """The defaults are those of a new run. Every checkpoint's seal holds these fields."""

    masks: str = "trl"  # which tokens carry loss: as in TRL, or "v1", as in format 1
    packer: str = "trl"  # how examples share a row: likewise
    splits_duplicates: bool = False  # whether --eval-fraction may put equal rows on both sides
    teaches_stopping: bool = True  # whether an adapter learns what `models/stopping.py` finds lacking
    requires_prompts: bool = True  # whether a row is bad if it goes on from no prompt of the chat template

    @classmethod
    def of(cls, seal: dict[str, Any] | None) -> Conventions:
        if seal is None:
            return cls()
        before_they_were_stored = cls(
            masks="v1", packer="v1", splits_duplicates=True, teaches_stopping=False, requires_prompts=False
        )
        return cls(**{f.name: seal.get(f.name, getattr(before_they_were_stored, f.name)) for f in fields(cls)})
