"""Decide which kernel runs attention, and how many of the scores that kernel can skip."""

from __future__ import annotations

from labkit.planner.cards import Card
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

BLOCK = 128  # tokens in one side of a kernel's tile


def _has_own_mask(shape: Shape, setup: Setup) -> bool:
    """Return whether attention needs a mask other than the plain causal one."""
    window = shape.traits.sliding_window
    has_window = window is not None and window < setup.row_length
    keeps_documents_apart = setup.packing and not setup.in_expert_loop  # that loop needs no mask
    forms_scores = any(layer.score_bytes for layer, _ in shape.layers)
    return has_window or keeps_documents_apart or forms_scores


def can_use_flash(shape: Shape, setup: Setup, card: Card) -> bool:
    """Return whether SDPA can use FlashAttention-2, which needs 16 bits, no mask or bias, and Ampere or later."""
    if _has_own_mask(shape, setup) or shape.traits.family.has_alibi:
        return False
    return setup.compute_bytes == 2 and card.capability >= (8, 0)


def share_of_pairs(shape: Shape, setup: Setup) -> float:
    """Return the share of the scores that is computed. A causal kernel skips the tiles above the diagonal."""
    if _has_own_mask(shape, setup):
        return 1
    tiles = max(1, setup.row_length / BLOCK)
    return (tiles + 1) / (2 * tiles)
