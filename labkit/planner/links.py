"""Estimate how long a transfer takes on the links that it must cross."""

from __future__ import annotations

import math

from labkit.planner.cards import Card
from labkit.planner.efficiency import Efficiency
from labkit.planner.setups import Setup
from labkit.planner.traffic import Transfer


def members_on_a_node(transfer: Transfer, setup: Setup) -> int:
    """Return how many ranks of one group share a node. Ranks are numbered node by node."""
    per_node = setup.layout.world_size // setup.layout.nodes
    return max(1, min(transfer.ranks, per_node // transfer.stride))


def seconds(transfer: Transfer, setup: Setup, card: Card, efficiency: Efficiency) -> float:
    """Return the time for the transfer's bytes on the slower of its links, plus the latency of its calls."""
    if transfer.kind == "offload":
        return transfer.sent / (card.host_gb_per_s * 1e9 * efficiency.link)
    network_bytes_per_second = (setup.network_gbps or card.network_gbps) * 1e9 / 8
    inside = transfer.sent / (card.link_gb_per_s * 1e9)
    outside = _leaving_a_node(transfer, setup) / network_bytes_per_second
    return max(inside, outside) / efficiency.link + transfer.calls * _latency(transfer, setup, efficiency)


def crosses_nodes(transfer: Transfer, setup: Setup) -> bool:
    return members_on_a_node(transfer, setup) < transfer.ranks


def _latency(transfer: Transfer, setup: Setup, efficiency: Efficiency) -> float:
    """Return the seconds that one call takes however few bytes it carries."""
    if transfer.axis == "pipeline" and crosses_nodes(transfer, setup):
        return efficiency.stage_seconds
    if transfer.axis == "tensor" and crosses_nodes(transfer, setup):
        return 2 * (transfer.ranks - 1) * efficiency.network_hop_seconds  # twice round a ring, with nothing to hide it
    return _hops(transfer) * efficiency.hop_seconds


def _leaving_a_node(transfer: Transfer, setup: Setup) -> float:
    """Return the bytes that all the ranks of one node send to other nodes."""
    per_node = setup.layout.world_size // setup.layout.nodes
    members = members_on_a_node(transfer, setup)
    if members == transfer.ranks:
        return 0
    if transfer.kind == "all-to-all":  # every rank sends to every other
        return per_node * transfer.sent * (transfer.ranks - members) / (transfer.ranks - 1)
    groups = per_node / members  # a ring leaves a node at one rank, and each group has a ring
    return groups * transfer.sent


def _hops(transfer: Transfer) -> float:
    if transfer.kind in ("all-to-all", "ring send", "pipeline send"):
        return 1
    if transfer.kind in ("all-reduce", "tensor all-reduce"):  # where hops matter, NCCL goes up a tree and down again
        return 2 * math.log2(transfer.ranks)
    return transfer.ranks - 1
