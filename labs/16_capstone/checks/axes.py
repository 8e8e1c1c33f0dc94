"""Find the axes of a launch from what each rank computes and updates. A collective alone does not make an axis."""

from __future__ import annotations

import math

from labkit.checks.compare import demand

from .launch import RANKS, Launch, peers
from .task import LENGTH, SIZES

_FEW_NUMBERS = 1000  # bytes. A message of this size or less is a loss or a count
_CLEARLY_LESS = 0.8  # A script may skip a row's last token, and that is not a split.
_MOST_WORK = 1.5  # as a multiple of one process's work


def require_two(launch: Launch) -> None:
    step = launch.ordinary_steps()[0]
    _require_two_groups(launch, step)
    work = [_mlp_work(launch, step, rank) for rank in range(RANKS)]
    if not any(work):
        return  # The script has its own code for the MLP, so we cannot see how it is split.
    demand(
        sum(work) <= _MOST_WORK,
        f"Together, the ranks do {sum(work):.1f} times the work of one process, so some of them compute the same thing. "
        "Does every replica take all the rows of a step? Each must take only its share.",
    )
    # If the ranks hold the weights in two different parts, one axis splits the weights and the other repeats them.
    parts = {places[places >= 0].sort().values.numpy().tobytes() for places in launch.places}
    splits = {split for rank in range(RANKS) if work[rank] for split in _splits(launch, step, rank)}
    demand(
        len(parts) == 2 or len(splits) >= 2,
        f"All four ranks split only {' and '.join(splits)}, and that is one axis. A collective that is not needed for "
        "the result does not add an axis.",
    )


def _require_two_groups(launch: Launch, step: int) -> None:
    for rank in range(RANKS):
        calls = launch.calls_in(step, rank)
        groups = {peers(call) for call in calls if call.bytes > _FEW_NUMBERS and len(peers(call)) > 1}
        demand(
            len(groups) >= 2,
            f"Rank {rank} exchanges tensors only within {[sorted(group) for group in groups]}. With two axes, each "
            "rank is in two different groups.",
        )


def _mlp_work(launch: Launch, step: int, rank: int) -> float:
    """Return this rank's work in the MLPs, as a share of one process's."""
    whole = launch.task.counts.global_batch * LENGTH * SIZES["intermediate_size"] * SIZES["num_hidden_layers"]
    return float(launch.updates[step - 1][rank]["mlp_calls"][:, 0].sum() / whole)


def _splits(launch: Launch, step: int, rank: int) -> list[str]:
    """Return the names of the things of which this rank computes only a part."""
    update = launch.updates[step - 1][rank]
    _, tokens, width = update["mlp_calls"].max(axis=0)
    layers = int(update["mlp_layers"]) or SIZES["num_hidden_layers"]
    shares = {
        "the layers": layers / SIZES["num_hidden_layers"],
        "each layer's matrices": width / SIZES["intermediate_size"],
        "each row's tokens": min(1, tokens / LENGTH),
    }
    shares["the rows"] = _mlp_work(launch, step, rank) / math.prod(shares.values())
    return [name for name, share in shares.items() if share < _CLEARLY_LESS]
