"""Decide which kernel runs attention, and how many of the scores that kernel can skip."""

from __future__ import annotations

from labkit.planner.activations import has_mask
from labkit.planner.cards import Card
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

BLOCK = 128  # tokens in one side of a kernel's tile


def can_use_flash(shape: Shape, setup: Setup, card: Card) -> bool:
    """Return whether SDPA can use FlashAttention-2, which needs 16 bits, no mask or bias, and Ampere or later."""
    family = shape.traits.family
    if has_mask(shape, setup, setup.row_length) or family.has_alibi:
        return False
    if family.has_latent_attention:  # its values are narrower than its keys
        return False
    return setup.compute_bytes == 2 and card.capability >= (8, 0)


def share_of_pairs(shape: Shape, setup: Setup) -> float:
    """Return the share of the scores that is computed. A causal kernel skips the tiles above the diagonal."""
    if has_mask(shape, setup, setup.row_length):
        return 1
    tiles = max(1, setup.row_length / BLOCK)
    return (tiles + 1) / (2 * tiles)
