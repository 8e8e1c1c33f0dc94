"""Count what TRL's DPOTrainer and GRPOTrainer hold beyond a supervised step: a reference model, and generation.

Both trainers compute their loss with the same fused head as SFTTrainer. So the training pass of each is planned as a
supervised pass over the same rows, and this file adds the rest. All sizes are in bytes.
"""

from __future__ import annotations

import math
from dataclasses import replace

from labkit.planner import activations, cards, loading, moments, textbook, traffic, units
from labkit.planner.setups import Setup
from labkit.planner.shapes import Layer, Shape
from labkit.planner.step import AT_REST, Moment, Step
from labkit.planner.textbook import BF16, FP32
from labkit.planner.zero_step import ZeroStep

PARTS = ("reference", "generator", "KV cache")
GENERATION, PRECOMPUTING = "generation", "precomputing"
PADDED_TO = 128  # on an H100 or a B200, TRL pads a row, or a prompt and a completion each, to a multiple of this
VLLM_SHARE = 0.3  # TRL's `vllm_gpu_memory_utilization`: vLLM takes this share of the card when it starts
SAMPLING_COPIES = 4  # of [rows, vocabulary] in fp32: the logits, a copy of them, the probabilities, and random numbers


def _padded(tokens: int, setup: Setup) -> int:
    capability = cards.capability_of(setup.gpu)
    if capability is None or capability[0] not in (9, 10):
        return tokens
    return math.ceil(tokens / PADDED_TO) * PADDED_TO


def _prompt_tokens(setup: Setup) -> int:
    return _padded(setup.seq_len - setup.completion_tokens, setup)


def _rollouts(setup: Setup) -> int:
    """Return the rows that a rank generates at once. TRL generates for all the passes of a step together."""
    return setup.batch * setup.grad_accum


def training_pass(setup: Setup) -> Setup:
    """Return the supervised set-up that trains on the same rows. Padded rows need a mask, as packed rows do."""
    if setup.objective == "dpo":
        rows, length = 2 * setup.batch, _padded(setup.seq_len, setup)  # a chosen row and a rejected row for each pair
    else:
        rows, length = setup.batch, _prompt_tokens(setup) + _padded(setup.completion_tokens, setup)
    supervised = {"objective": "sft", "reference": "auto", "generator": "transformers", "completion_length": None}
    return setup.but(**supervised, batch=rows, seq_len=length, packing=True)


class _ZeroWithoutPrefetch(ZeroStep):
    """ZeRO-3 prefetches only if the policy's modules run once in each pass. Otherwise it gathers one tensor at a time."""

    def gathered_ahead(self, count: int) -> float:
        return loading.largest_tensor(self.shape, self.setup)


def _step(shape: Shape, setup: Setup) -> Step:
    policy_generates = setup.objective == "grpo" and setup.generator == "transformers"
    policy_is_reference = setup.runs_reference and not setup.trains_base
    if setup.layout.uses_deepspeed and setup.layout.shards_weights and (policy_generates or policy_is_reference):
        return _ZeroWithoutPrefetch(shape, training_pass(setup))
    return moments.step_of(shape, training_pass(setup))


def moments_of(shape: Shape, setup: Setup) -> list[Moment]:
    """Return the moments of a step, in order."""
    step = _step(shape, setup)
    loaded, at_rest, forward, *later = moments.in_order(step)
    before = []
    if _precomputes_with_a_copy(setup):
        before = [_precomputing(step, setup)]
    if setup.objective == "grpo" and setup.generator == "transformers":
        before = _generation(step, setup)
    if setup.runs_reference:
        # DPO runs the reference after the policy's forward pass. GRPO runs it before the step's first pass.
        reference = _reference_pass(step, setup)
        if setup.objective == "dpo":
            later.insert(1, reference)
        else:
            before.append(reference)
    if _accumulates_whole_gradients(setup):
        *in_pass, update = later
        forward, *in_pass = [_with_whole_gradients(moment, step) for moment in [forward, *in_pass]]
        later = [*in_pass, update]
    always = {"reference": reference_bytes(shape, setup), "generator": generator_bytes(shape, setup), "KV cache": 0}
    found = [loaded, at_rest, *before, forward, *later]
    return [replace(moment, parts=_with(moment.parts, always)) for moment in found]


def _accumulates_whole_gradients(setup: Setup) -> bool:
    """Return whether the gradients stay unsharded until a step's last pass. That is the Trainer's default under FSDP."""
    return setup.grad_accum > 1 and setup.layout.uses_fsdp and setup.layout.state_shards > 1


def _whole_gradients(step: Step) -> float:
    return sum(unit.unreduced for unit in [step.embedding, *step.units, step.head, step.rest])


def _with_whole_gradients(moment: Moment, step: Step) -> Moment:
    gradients = max(moment.parts["gradients"], round(_whole_gradients(step)))
    return replace(moment, parts=moment.parts | {"gradients": gradients})


def _with(parts: dict[str, int], more: dict[str, float]) -> dict[str, int]:
    return parts | {name: parts.get(name, 0) + round(size) for name, size in more.items()}


def _idle(step: Step, name: str, phase: str, parts: dict[str, float]) -> Moment:
    """Return a moment between two steps, when there are no gradients."""
    return Moment(name, _with(step.at(AT_REST).parts, parts), phase)


def _working_bytes(layer: Layer, step: Step) -> float:
    """Return what one token needs inside a layer, when nothing is saved for backward."""
    setup, hidden = step.setup, step.shape.hidden
    residual = 3 * hidden * activations.residual_bytes(setup)  # the embeddings, the layer's input, and its stream
    normed = hidden * activations.residual_bytes(setup)
    inner = sum(matrix.inputs for matrix in layer.of("mlp") if matrix.closes)
    inner += layer.top_k * sum(matrix.inputs for matrix in layer.of("expert") if matrix.closes)
    adapter = 0 if setup.trains_base else inner * FP32  # its output, beside that of the matrix which it adapts
    return residual + normed + 3 * inner * setup.compute_bytes + adapter  # the activated gate, up, and their product


def _forward_without_gradients(step: Step, rows: int, length: int) -> float:
    in_layer = max(_working_bytes(layer, step) for layer, _ in step.shape.layers)
    mask = length  # one boolean for each key
    return rows * length * (in_layer + mask)


def _cast_weights(step: Step) -> float:
    """Return the 16-bit copies of the weights that autocast keeps until a forward pass ends."""
    return sum(costs.cached_copies for costs in step.costs)


# The reference model


def _has_own_reference(setup: Setup) -> bool:
    """Return whether the reference is a second model. With adapters, it is the policy with its adapters switched off."""
    return setup.runs_reference and setup.trains_base


def reference_bytes(shape: Shape, setup: Setup) -> float:
    """Return what a rank holds of the reference model for the whole run. TRL loads it in the policy's type."""
    if not _has_own_reference(setup):
        return 0
    whole = shape.total_params * units.stored_bytes(setup)
    if not setup.layout.shards_weights:
        return whole
    shard = 0 if setup.layout.offload else whole / setup.layout.state_shards
    if setup.layout.keeps_weights_gathered:  # they would be freed in backward, and the reference has no backward
        return shard + shape.total_params * setup.compute_bytes
    return shard


def _regathers(setup: Setup) -> bool:
    """Return whether FSDP gathers the weights anew for every forward pass."""
    return setup.layout.uses_fsdp and setup.layout.stage == 3 and setup.layout.state_shards > 1


def _gathers_reference_whole(setup: Setup) -> bool:
    return _has_own_reference(setup) and _regathers(setup)


def _gathered_reference(shape: Shape, setup: Setup) -> float:
    """TRL makes the whole reference one FSDP unit. FSDP2 gathers a unit into a buffer, and copies it out of that."""
    return 2 * shape.total_params * setup.compute_bytes


def _precomputes_with_a_copy(setup: Setup) -> bool:
    """Return whether TRL loads a reference model only to precompute. It does so under FSDP, and else uses the policy."""
    is_sharded = setup.layout.uses_fsdp and setup.layout.state_shards > 1
    return setup.reference == "precomputed" and setup.trains_base and is_sharded


def _precomputing(step: Step, setup: Setup) -> Moment:
    """Return the peak of the pass over the data before training. The policy is not yet on the card."""
    shard = step.shape.total_params * units.stored_bytes(setup) / setup.layout.state_shards
    parts = {"reference": shard, "gathered": _gathered_reference(step.shape, setup), "temporaries": _pass_bytes(step)}
    return Moment(PRECOMPUTING, _with(dict.fromkeys(step.at_rest().parts, 0), parts), PRECOMPUTING)


def _pass_bytes(step: Step) -> float:
    """Return the activations of the reference's forward pass, at their largest: in a layer, or in the fused head."""
    tile = step.fused_loss()[0].parts["logits"]
    return max(tile, _forward_without_gradients(step, step.setup.batch, step.setup.seq_len)) + _cast_weights(step)


def _reference_pass(step: Step, setup: Setup) -> Moment:
    shape = step.shape
    at_head = step.fused_loss()[0].parts
    working = _pass_bytes(step)
    gathered = step.gathered_at_head() + step.all_gather_buffers()
    if _gathers_reference_whole(setup):
        gathered = _gathered_reference(shape, setup)
    elif _has_own_reference(setup) and setup.layout.keeps_weights_gathered:
        gathered = 0  # `reference_bytes` has them
    if setup.objective == "grpo":
        return _idle(step, "reference model", "reference", {"gathered": gathered, "temporaries": working})
    if _has_own_reference(setup):
        gathered += step.gathered_at_head()  # the policy's weights that stay gathered for its backward pass
    parts = at_head | {"logits": 0, "gathered": round(gathered), "temporaries": round(working)}
    return Moment("reference model", parts, "reference")


# Generation


def _kv_values(shape: Shape) -> float:
    """Return the number of values in one token's keys and values, in all the layers."""
    return sum((layer.attention_width - layer.attended / 2) * count for layer, count in shape.layers)


def _generation(step: Step, setup: Setup) -> list[Moment]:
    """Return two moments of transformers' `generate`: the end of the prefill, and the last token."""
    shape, rows = step.shape, _rollouts(setup)
    prompt = _prompt_tokens(setup)
    length = prompt + setup.completion_tokens
    per_token = _kv_values(shape) * activations.residual_bytes(setup)
    if setup.layout.uses_deepspeed:
        gathered = sum(unit.gathered for unit in [step.embedding, *step.units, step.head, step.rest])  # all, at once
    else:
        gathered = step.gathered_at_head() + step.all_gather_buffers()

    growing = rows * length * per_token / (2 * shape.depth)  # the cache copies a layer's keys to append a token
    sampling = rows * shape.vocabulary * SAMPLING_COPIES * FP32
    prefill = {"KV cache": rows * prompt * per_token, "activations": _forward_without_gradients(step, rows, prompt)}
    last_token = {"KV cache": rows * length * per_token, "activations": max(growing, sampling)}
    weights = {"gathered": gathered, "temporaries": _cast_weights(step)}
    return [
        _idle(step, "generation, prefill", GENERATION, prefill | weights),
        _idle(step, "generation, last token", GENERATION, last_token | weights),
    ]


def generator_bytes(shape: Shape, setup: Setup) -> float:
    """Return what vLLM takes on each card. It needs a whole copy of the weights, and the KV cache of one sequence."""
    if setup.generator != "vllm":
        return 0
    return max(_vllms_share(setup), _vllms_weights(shape, setup) + _vllms_sequence(shape, setup))


def _vllms_share(setup: Setup) -> float:
    return 0 if setup.gpu is None else VLLM_SHARE * cards.memory_of(setup.gpu)


def _vllms_weights(shape: Shape, setup: Setup) -> float:
    return shape.total_params * float(textbook.frozen_bytes(shape, setup.but(precision="bf16")))


def _vllms_sequence(shape: Shape, setup: Setup) -> float:
    return setup.seq_len * _kv_values(shape) * BF16


# What is sent, and what the user should know


def sent_bytes(shape: Shape, setup: Setup) -> float:
    """Return the bytes that a rank sends in a step. Each further forward pass gathers sharded weights once more."""
    supervised = training_pass(setup)
    transfers = traffic.between_ranks(shape, supervised, supervised.tokens)
    one_gather = sum(transfer.sent for transfer in transfers if transfer.during == "forward") / setup.grad_accum
    gathers = setup.grad_accum if setup.runs_reference and setup.layout.stage == 3 else 0
    if setup.objective == "grpo":
        is_for_each_token = setup.generator == "transformers" and _regathers(setup)
        gathers += setup.completion_tokens if is_for_each_token else 1
    sent = gathers * one_gather
    for transfer in transfers:
        is_once = transfer.kind == "reduce-scatter" and _accumulates_whole_gradients(setup)
        sent += transfer.sent / setup.grad_accum if is_once else transfer.sent
    return sent


def notes(shape: Shape, setup: Setup) -> list[str]:
    found = []
    if _gathers_reference_whole(setup) or _precomputes_with_a_copy(setup):
        size = _gathered_reference(shape, setup) / 1e9
        found.append(
            f"TRL gathers the whole reference model at once, which takes {size:,.1f} GB however many GPUs there are. "
            "With adapters, there is no second model to gather."
        )
    if setup.objective != "sft" and setup.trains_base and _accumulates_whole_gradients(setup):
        size = _whole_gradients(_step(shape, setup)) / 1e9
        found.append(
            f"While it accumulates, TRL keeps the whole gradients on each GPU, which take {size:,.1f} GB. "
            "accelerate's setting sync_each_batch keeps them sharded."
        )
    if setup.objective != "grpo":
        return found
    if setup.generator == "transformers":
        found.append(
            f"Each GPU generates {_rollouts(setup):,} completion(s) at once: the batch, times the accumulation passes."
        )
        if _regathers(setup):
            found.append("FSDP2 gathers all the weights again for every token that is generated, which is very slow.")
    elif setup.generator == "vllm":
        taken = generator_bytes(shape, setup)
        sequences = round(taken - _vllms_weights(shape, setup)) // round(_vllms_sequence(shape, setup))
        found.append(
            f"vLLM takes {taken / 1e9:,.1f} GB of each card, for its own copy of the weights "
            f"and the KV cache of {sequences:,} full sequence(s)."
        )
        if taken > _vllms_share(setup) > 0:
            found.append(f"That is more than TRL's default of {VLLM_SHARE:.0%}: raise vllm_gpu_memory_utilization.")
    else:
        found.append("The server needs GPUs of its own, which this plan does not count.")
    return found
