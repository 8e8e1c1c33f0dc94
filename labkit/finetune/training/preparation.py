"""How a run turns its file into rows of tokens. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.finetune.data import batches
from labkit.finetune.data.conversations import Data
from labkit.finetune.data.encoding import Encoder
from labkit.finetune.data.formats import Reader


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """The steps from a file to rows. The defaults are those of every new run.

    A resumed run stays on its loss curve only if its rows are prepared as before. So each checkpoint and report
    stores the `name`, and `checkpoints.Opener.preparation` finds the steps for it.
    """

    name: str = "standard"
    masks: str = "trl"  # the report's word for the rule by which tokens carry loss
    reader: type[Reader] = Reader
    encoder: type[Encoder] = Encoder
    # Rows with equal keys go to the same side of --eval-fraction.
    split_keys: Callable[[Data], Sequence[Any]] = lambda data: data.keys
    pack: Callable[[list[int], int], list[list[int]]] = batches.pack
    teaches_stopping: bool = True  # whether an adapter learns the tokens that models/stopping.py describes


STANDARD = Preparation()
