"""How fast attention runs: which kernel takes it, and how much of the square of scores that kernel skips."""

from __future__ import annotations

from labkit.planner.cards import Card
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

BLOCK = 128  # tokens in one side of a kernel's tile


def _has_own_mask(shape: Shape, setup: Setup) -> bool:
    """One that is not just causal."""
    window = shape.traits.sliding_window
    has_window = window is not None and window < setup.row_length
    keeps_documents_apart = setup.packing and not setup.in_expert_loop  # which attends to one document at a time
    forms_scores = any(layer.score_bytes for layer, _ in shape.layers)
    return has_window or keeps_documents_apart or forms_scores


def can_use_flash(shape: Shape, setup: Setup, card: Card) -> bool:
    """SDPA's FlashAttention-2 kernel takes 16 bits and no mask or bias, and needs Ampere or later."""
    if _has_own_mask(shape, setup) or shape.traits.family.has_alibi:
        return False
    return setup.compute_bytes == 2 and card.capability >= (8, 0)


def share_of_pairs(shape: Shape, setup: Setup) -> float:
    """A causal kernel computes the tiles on and below the diagonal. Under any other mask, it computes them all."""
    if _has_own_mask(shape, setup):
        return 1
    tiles = max(1, setup.row_length / BLOCK)
    return (tiles + 1) / (2 * tiles)
