"""What one rank sends in a step, with ring collectives, and what it computes meanwhile."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import adapters, textbook, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """All the collectives of one kind and purpose in a step."""

    kind: str  # all-gather, reduce-scatter, all-reduce, all-to-all or offload
    sent: float  # bytes
    during: str | None  # what can hide it: every forward, every backward, the last backward, or nothing
    calls: float = 0
    ranks: int = 1  # in the group
    stride: int = 1  # from one rank of the group to the next


def sent_bytes(shape: Shape, setup: Setup) -> float:
    """To other ranks, with rows of full length."""
    return sum(transfer.sent for transfer in between_ranks(shape, setup, setup.tokens))


def between_ranks(shape: Shape, setup: Setup, tokens: int) -> list[Transfer]:
    found = [*_within_replica(shape, setup), *_between_replicas(shape, setup), _to_experts(shape, setup, tokens)]
    return [transfer for transfer in found if transfer.sent]


def _gradient_bytes(setup: Setup) -> int:
    if setup.layout.stage == 0 and setup.is_mixed:
        return textbook.FP32  # under autocast, DDP's weights are fp32, and so are their gradients
    return setup.compute_bytes


def _weights_and_gradients(shape: Shape, setup: Setup) -> tuple[float, float]:
    """The bytes of all that a rank computes with, unsharded."""
    base = float(textbook.local_params(shape.total_params, shape.expert_params, setup.layout, sharded=False))
    trained, frozen = (base, 0.0) if setup.trains_base else (adapters.total(shape, setup), base)
    weights = trained * setup.compute_bytes + frozen * float(textbook.frozen_bytes(shape, setup))
    return weights, trained * _gradient_bytes(setup)


def _within_replica(shape: Shape, setup: Setup) -> list[Transfer]:
    layout, passes = setup.layout, setup.grad_accum
    weights, gradients = _weights_and_gradients(shape, setup)

    def collective(kind: str, size: float, times: int, during: str | None) -> Transfer:
        # In a reduce-scatter or an all-gather, a rank sends all but its own share. There is one for each layer.
        sent = times * size * (layout.shards - 1) / layout.shards
        return Transfer(kind=kind, sent=sent, during=during, calls=times * shape.depth, ranks=layout.shards)

    if layout.stage >= 2:
        found = [collective("reduce-scatter", gradients, passes, "backward")]
    else:
        found = [collective("reduce-scatter", gradients, 1, "last backward")]
    if not layout.shards_weights:  # the updated weights are gathered once, after the optimizer's step
        return [*found, collective("all-gather", gradients, 1, None)]
    found.append(collective("all-gather", weights, passes, "forward"))
    if layout.stage == 3:
        found.append(collective("all-gather", weights, passes, "backward"))
    return found


def _between_replicas(shape: Shape, setup: Setup) -> list[Transfer]:
    """The ranks that hold the same part of a weight all-reduce its gradient, and fewer hold each expert."""
    layout = setup.layout
    trained, trained_in_experts = textbook.trained_params(shape, setup)
    during = None if setup.in_expert_loop else "last backward"  # that loop reduces when backward has ended

    def all_reduce(params: int, parts: int) -> Transfer:
        holders = layout.dp_size / parts
        sent = 2 * (holders - 1) / holders * params / parts * _gradient_bytes(setup)
        return Transfer(
            kind="all-reduce", sent=sent, during=during, calls=shape.depth, ranks=int(holders), stride=parts
        )

    dense = all_reduce(trained - trained_in_experts, layout.shards)
    return [dense, all_reduce(trained_in_experts, max(layout.shards, layout.ep_size))]


def _to_experts(shape: Shape, setup: Setup, tokens: int) -> Transfer:
    """Each token goes to each of its experts, unless that expert is on its own rank. The layer waits for it."""
    copies_of_a_token = sum(layer.top_k * count for layer, count in shape.layers)
    routed = copies_of_a_token * tokens * shape.hidden * setup.compute_bytes  # [tokens * top_k, hidden]
    # There and back in forward and in backward, and with checkpointing once more in the recomputation.
    times = setup.grad_accum * (6 if setup.checkpointing else 4)
    ep_size = setup.layout.ep_size
    sent = times * routed * (ep_size - 1) / ep_size
    return Transfer(kind="all-to-all", sent=sent, during=None, calls=times * shape.depth, ranks=ep_size)


def with_host(shape: Shape, setup: Setup) -> list[Transfer]:
    """What offload moves between the card and the host's memory."""
    layout, passes = setup.layout, setup.grad_accum
    if not layout.offload:
        return []
    weights, gradients = (size / layout.shards for size in _weights_and_gradients(shape, setup))
    widening = units.stored_bytes(setup) / setup.compute_bytes  # FSDP moves a trained shard as it is stored
    weights += gradients * (widening - 1)
    gradients *= widening

    if not layout.shards_weights:  # the gradients go down, and the updated weights come back
        down = Transfer(kind="offload", sent=gradients * (passes if layout.stage == 2 else 1), during="backward")
        return [down, Transfer(kind="offload", sent=gradients, during=None)]
    in_backward = gradients + weights if layout.stage == 3 else gradients
    return [
        Transfer(kind="offload", sent=passes * weights, during="forward"),
        Transfer(kind="offload", sent=passes * in_backward, during="backward"),
    ]
