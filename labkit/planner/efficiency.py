"""The constants that say how near a card comes to its maker's figures. docs/speed.md says how each was set."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner.cards import Card


@dataclass(frozen=True)
class Efficiency:
    # Fitted to published runs, by `python -m benchmarks.calibration`
    products: float = 0.92  # the share of the peak FLOPs that a matrix product reaches, apart from moving its bytes
    products_since_hopper: float = 0.78
    attention: float = 0.32  # the same for attention under a mask or a bias
    attention_since_hopper: float = 0.18
    memory: float = 0.55  # the share of the memory's bandwidth that PyTorch's kernels reach, where it is HBM
    contention: float = 0.57  # the seconds that computation loses for each second of communication beside it
    hop_seconds: float = 6e-6  # for a collective to pass from one rank to the next, however little it carries
    # Fitted to published runs with tensor and pipeline parallelism
    collective_seconds: float = 0.86e-3  # Python's time for one all-reduce inside a layer
    network_hop_seconds: float = 0.23e-3  # `hop_seconds` for a TP group that spans nodes
    stage_seconds: float = 11e-3  # to hand a micro-batch to a stage on another node

    # Not fitted
    # With sums in fp32, a GeForce card's tensor cores run at half speed, and so are never short of data.
    products_on_geforce: float = 1.0
    memory_gddr: float = 0.91  # GDDR is slower than HBM, so the same kernels keep it busy
    flash: float = 0.6  # the share of the peak FLOPs that FlashAttention-2 reaches
    flash_since_hopper: float = 0.35
    link: float = 0.8  # the share of a link's bandwidth that a large message reaches
    kernel_seconds: float = 13e-6  # for Python and autograd to start one kernel
    host_bytes_per_second: float = 100e9  # of a node's memory, which all its ranks share

    def of_memory(self, card: Card) -> float:
        return self.memory if card.has_hbm else self.memory_gddr

    def of_products(self, card: Card, precision: str) -> float:
        if card.is_geforce and precision != "fp32":
            return self.products_on_geforce
        return self.products_since_hopper if _has_large_tensor_cores(card) else self.products

    def of_attention(self, card: Card, *, is_flash: bool) -> float:
        if is_flash:
            return self.flash_since_hopper if _has_large_tensor_cores(card) else self.flash
        return self.attention_since_hopper if _has_large_tensor_cores(card) else self.attention


def _has_large_tensor_cores(card: Card) -> bool:
    """Return whether this is a data-centre card since Hopper. Kernels reach a smaller share of those cards' peak."""
    return card.capability[0] in (9, 10)
