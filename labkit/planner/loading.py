"""Count the bytes that loading and saving take, on a card and on the host, as labkit's trainers do them."""

from __future__ import annotations

from labkit.planner import adapters, textbook, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Shape

PROCESS_BYTES = 3 * 10**9  # an allowance for each rank's Python, libraries and CUDA runtime


def _weight_bytes(setup: Setup) -> int:
    """Return the bytes of one unquantized weight as it is loaded."""
    return units.stored_bytes(setup) if setup.trains_base else setup.compute_bytes


def _whole_model(shape: Shape, setup: Setup) -> float:
    """Return the bytes of the whole model, with its adapters."""
    size: float = shape.total_params * _weight_bytes(setup) + adapters.total(shape, setup) * units.stored_bytes(setup)
    if packed_as := textbook.quantization(shape, setup):
        saved_by_packing = _weight_bytes(setup) - float(packed_as.bits + packed_as.scale_bits) / 8
        for layer, count in shape.layers:
            linear = sum(m.params for m in layer.matrices if adapters.is_linear(m, setup))
            size -= saved_by_packing * count * linear
    return size


def largest_tensor(shape: Shape, setup: Setup) -> float:
    sizes: list[float] = [shape.embedding_params]
    for layer, _ in shape.layers:
        for matrix in layer.matrices:
            if matrix.role == "expert" and setup.expert_layout == "fused":
                sizes.append(matrix.params / setup.layout.ep_size * units.padding_factor(layer.experts, setup))
            else:
                sizes.append(matrix.inputs * matrix.outputs)
    return max(sizes) * _weight_bytes(setup)


def on_card(shape: Shape, setup: Setup, weights_at_rest: float) -> dict[str, float]:
    """Return the memory that is allocated on a card at the end of loading."""
    layout = setup.layout
    if layout.uses_deepspeed and layout.shards_weights and textbook.quantization(shape, setup):
        # ZeRO-3 cuts its shards out of packed weights only once they are all on the card.
        return {
            "weights": _whole_model(shape, setup),
            "temporaries": largest_tensor(shape, setup) / layout.state_shards,
        }

    if layout.tp_size > 1:
        in_transit = 0.0  # each rank reads only its own slices
    elif layout.shards_weights:
        in_transit = 2 * largest_tensor(
            shape, setup
        )  # the tensor that is being sent to its ranks, and the one before it
    elif shape.experts and setup.expert_layout == "fused" and not setup.in_expert_loop:
        in_transit = largest_tensor(shape, setup)  # experts are read one by one, and then copied into one tensor
    else:
        in_transit = 0  # each tensor is read straight into its place
    return {"weights": weights_at_rest, "temporaries": in_transit}


def _deepspeeds_host_buffers(shape: Shape, setup: Setup) -> float:
    """Return what one rank keeps on the host for an offloaded optimizer, beyond the textbook's model states."""
    layout = setup.layout
    if not (layout.uses_deepspeed and layout.offload):
        return 0
    bytes_each = textbook.FP32  # the gradients, in the optimizer's type
    if layout.stage < 3:
        bytes_each += setup.compute_bytes  # the new weights, on their way to the card
        if setup.optimizer == "adamw":
            bytes_each += 2 * textbook.FP32  # on a CPU it makes two temporaries, and the whole share is one tensor
    return bytes_each * float(textbook.local_params(*textbook.trained_params(shape, setup), layout, sharded=True))


def on_node(shape: Shape, setup: Setup, offloaded_by_rank: float) -> dict[str, int]:
    """Return the host memory that rank 0's node needs. No other node needs more."""
    layout = setup.layout
    ranks = layout.world_size // layout.nodes
    if layout.engine == "fsdp1":
        loading = ranks * _whole_model(shape, setup)
    elif layout.shards_weights and layout.tp_size == 1:
        loading = _whole_model(shape, setup)  # rank 0 reads it, and sends each rank its shards
    else:
        loading = ranks * largest_tensor(shape, setup)  # on its way to the card

    if setup.in_expert_loop:  # each rank writes its own experts, a layer at a time
        saving = (shape.total_params - shape.expert_params) * _weight_bytes(setup) + loading
    else:  # rank 0 gathers all that has trained
        trained = shape.total_params if setup.trains_base else adapters.total(shape, setup)
        saving = trained * units.stored_bytes(setup)

    return {
        "processes": ranks * PROCESS_BYTES,
        "offloaded": round(ranks * (offloaded_by_rank + _deepspeeds_host_buffers(shape, setup))),
        "loading_or_saving": round(max(loading, saving)),
    }
