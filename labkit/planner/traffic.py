"""Count the bytes that one rank sends in a step, with ring collectives, and say what each transfer can overlap with."""

from __future__ import annotations

from dataclasses import dataclass

from labkit.planner import activations, adapters, textbook, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """All the collectives of one kind and purpose in a step."""

    kind: str  # as a plan's breakdown names it
    axis: str = "data"  # the kind of parallelism that it serves: data, expert, tensor, pipeline or context
    sent: float  # bytes
    during: (
        str | None
    )  # what it can overlap with: forward, backward, the last backward, the attention in either, or nothing
    calls: float = 0
    ranks: int = 1  # in the group
    stride: int = 1  # from one rank of the group to the next


def between_ranks(shape: Shape, setup: Setup, tokens: int) -> list[Transfer]:
    """Return a step's transfers. `shape` is this rank's part of the model, and `tokens` are its tokens in one pass."""
    found = [*_within_replica(shape, setup), *_between_replicas(shape, setup), _to_experts(shape, setup, tokens)]
    if setup.tp_size > 1:
        found += _within_layers(shape, setup, tokens)
    if setup.pp_size > 1:
        found += _between_stages(shape, setup, tokens)
    if setup.cp_size > 1:
        found += _round_the_ring(shape, setup, tokens)
    return [transfer for transfer in found if transfer.sent]


def _gradient_bytes(setup: Setup) -> int:
    if setup.layout.stage == 0 and setup.is_mixed:
        return textbook.FP32  # under autocast, DDP's weights are fp32, and so are their gradients
    if setup.is_mixed and setup.tp_size > 1 and setup.layout.engine == "fsdp2":
        return textbook.FP32  # transformers has FSDP2 reduce in fp32
    return setup.compute_bytes


def _weights_and_gradients(shape: Shape, setup: Setup) -> tuple[float, float]:
    """Return the unsharded bytes of the weights that a rank computes with, and of their gradients."""
    base = float(textbook.local_params(shape.total_params, shape.expert_params, setup.layout, sharded=False))
    trained = base if setup.trains_base else adapters.total(shape, setup)
    frozen = 0.0 if setup.trains_base else base
    weights = trained * setup.compute_bytes + frozen * float(textbook.frozen_bytes(shape, setup))
    return weights, trained * _gradient_bytes(setup)


def _within_replica(shape: Shape, setup: Setup) -> list[Transfer]:
    layout, passes = setup.layout, setup.grad_accum
    weights, gradients = _weights_and_gradients(shape, setup)

    def collective(kind: str, size: float, times: int, during: str | None) -> Transfer:
        # In a reduce-scatter or an all-gather, a rank sends all but its own share. There is one for each layer.
        sent = times * size * (layout.state_shards - 1) / layout.state_shards
        return Transfer(
            kind=kind,
            sent=sent,
            during=during,
            calls=times * shape.depth,
            ranks=layout.state_shards,
            stride=layout.tp_size,
        )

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
    """Return the all-reduces among the ranks that hold the same part of a weight. Fewer ranks hold each expert."""
    layout = setup.layout
    trained, trained_in_experts = textbook.trained_params(shape, setup)
    during = None if setup.in_expert_loop else "last backward"  # that loop reduces when backward has ended

    def all_reduce(params: int, parts: int) -> Transfer:
        holders = layout.dp_size * layout.cp_size / parts
        sent = 2 * (holders - 1) / holders * params / parts * _gradient_bytes(setup)
        return Transfer(
            kind="all-reduce",
            sent=sent,
            during=during,
            calls=shape.depth,
            ranks=int(holders),
            stride=parts * layout.tp_size,
        )

    dense = all_reduce(trained - trained_in_experts, layout.state_shards)
    return [dense, all_reduce(trained_in_experts, max(layout.state_shards, layout.ep_size))]


def _to_experts(shape: Shape, setup: Setup, tokens: int) -> Transfer:
    """Return the all-to-alls that take each token to its experts' ranks and back. The layer waits for them."""
    copies_of_a_token = sum(layer.top_k * count for layer, count in shape.layers)
    routed = copies_of_a_token * tokens * shape.hidden * setup.compute_bytes  # [tokens * top_k, hidden]
    # There and back in forward and in backward, and with checkpointing once more in the recomputation.
    times = setup.grad_accum * (6 if setup.checkpointing else 4)
    ep_size = setup.layout.ep_size
    sent = times * routed * (ep_size - 1) / ep_size
    return Transfer(
        kind="all-to-all",
        axis="expert",
        sent=sent,
        during=None,
        calls=times * shape.depth,
        ranks=ep_size,
        stride=setup.tp_size * setup.cp_size,
    )


def all_reduces_in_layers(shape: Shape, setup: Setup) -> tuple[int, int]:
    """Count tensor parallelism's all-reduces in one forward pass and in one backward pass.

    Under sequence parallelism, a reduce-scatter and an all-gather together count as one.
    """
    if setup.tp_size == 1:
        return 0, 0
    in_forward = 2 * shape.depth  # after attention, and after the MLP
    if setup.sequence_parallel:
        return in_forward, in_forward
    # DTensor sums the gradient of its input for each of q, k, v, gate and up.
    return in_forward, sum(count for layer, count in shape.layers for m in layer.matrices if not m.closes)


def _within_layers(shape: Shape, setup: Setup, tokens: int) -> list[Transfer]:
    ranks, passes = setup.tp_size, setup.grad_accum
    in_forward, in_backward = all_reduces_in_layers(shape, setup)
    repeated = shape.depth if setup.checkpointing else 0  # the recomputation ends before the MLP's all-reduce
    in_forward += repeated
    in_backward += sum(
        [shape.has_embedding, shape.has_head and shape.head_slices == 1]
    )  # the embedding and the head add one each

    calls = passes * (in_forward + in_backward)
    for_one_value = in_forward * setup.compute_bytes + in_backward * activations.residual_bytes(setup)
    sent = passes * 2 * (ranks - 1) / ranks * tokens * shape.hidden * for_one_value  # [tokens, hidden] in each
    head = passes * (shape.head_slices - 1) * shape.embedding_params * activations.residual_bytes(setup)
    return [
        Transfer(kind="tensor all-reduce", axis="tensor", sent=sent, during=None, calls=calls, ranks=ranks),
        Transfer(kind="all-gather of the head", axis="tensor", sent=head, during=None, calls=passes, ranks=ranks),
    ]


def _between_stages(shape: Shape, setup: Setup, tokens: int) -> list[Transfer]:
    """Return a pipeline's sends. For each micro-batch, a stage sends its output on, and its input's gradient back."""
    calls = setup.grad_accum * (2 - sum([shape.has_embedding, shape.has_head]))
    sent = calls * tokens * setup.share_between_blocks * shape.hidden * activations.residual_bytes(setup)
    if shape.is_tied_to_other_end and setup.trains_base:
        sent += shape.embedding_params * _gradient_bytes(setup) / setup.layout.state_shards
    stride = setup.gpus // setup.pp_size
    return [
        Transfer(
            kind="pipeline send",
            axis="pipeline",
            sent=sent,
            during=None,
            calls=calls,
            ranks=setup.pp_size,
            stride=stride,
        )
    ]


def _round_the_ring(shape: Shape, setup: Setup, tokens: int) -> list[Transfer]:
    """Return ring attention's sends. Keys and values visit every other rank, and in backward their gradients do too."""
    ranks = setup.cp_size
    keys_and_values = sum((layer.attention_width - layer.attended / 2) * count for layer, count in shape.layers)
    block = tokens * keys_and_values * setup.compute_bytes

    def ring(hops: int, during: str) -> Transfer:
        sent = setup.grad_accum * hops * block
        calls = setup.grad_accum * hops * shape.depth
        return Transfer(
            kind="ring send", axis="context", sent=sent, during=during, calls=calls, ranks=ranks, stride=setup.tp_size
        )

    visits = ranks - 1
    repeated = visits if setup.checkpointing else 0
    gradients = ranks  # one more hop brings each gradient to the rank that owns those keys
    return [ring(visits, "forward attention"), ring(repeated + visits + gradients, "backward attention")]


def with_host(shape: Shape, setup: Setup) -> list[Transfer]:
    """Return the transfers between the card and the host's memory that offloading makes."""
    layout, passes = setup.layout, setup.grad_accum
    if not layout.offload:
        return []
    weights, gradients = (size / layout.state_shards for size in _weights_and_gradients(shape, setup))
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
