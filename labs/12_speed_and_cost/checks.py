"""The checks of this lab's exercises. None reads a clock: FLOPs come from PyTorch's counter, and speeds are given."""

from __future__ import annotations

import functools
import itertools
import random
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from labkit import planner
from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same
from labkit.checks.trial import Trial
from labkit.errors import UserError
from labkit.planner import advice, meta, search

_COUNTERS = ("transformers", "torch.utils.flop_counter")
Spans = list[tuple[float, float]]


def _config(trial: Trial, **changes: Any) -> dict[str, Any]:
    """Return a Qwen3 config with random sizes, so that the result cannot be looked up and every term matters."""
    sizes = {
        "num_hidden_layers": trial.random.randint(3, 5),
        "hidden_size": 128 * trial.random.randint(17, 23),
        "intermediate_size": 256 * trial.random.randint(20, 30),
        "head_dim": trial.random.choice([96, 128]),
        "vocab_size": 1000 * trial.random.randint(20, 40),
    }
    return planner.config_of("Qwen3-8B") | sizes | changes


def _judge(got: Any, want: float, what: str, suspects: dict[str, float], tolerance: float) -> None:
    """Compare two numbers. Give a mistake's hint only if that mistake gives exactly the answer's number."""
    hints = [hint for hint, wrong in suspects.items() if close(got, wrong, min(tolerance, 1e-4))]
    same(got, want, what, suspects={" Or: ".join(hints): got} if hints else {}, tolerance=tolerance)


def _counted(config: dict[str, Any], batch: int, seq_len: int, *, trained: bool = True) -> tuple[int, int]:
    """Count the FLOPs of a real pass: those of the products with weights, and those of attention."""
    with torch.device("meta"):
        model = meta.build(config, "the config", attn_implementation="eager").requires_grad_(trained)
        embedded = torch.zeros(batch, seq_len, config["hidden_size"], requires_grad=True)
        mask = torch.zeros(batch, 1, seq_len, seq_len)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded, attention_mask=mask, use_cache=False).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    return counts[torch.ops.aten.mm], counts[torch.ops.aten.bmm]


@exercise(
    {
        "short sequences": (128, True, {"num_key_value_heads": 32}),
        "grouped keys and values": (128, True, {}),
        "long sequences": (8192, True, {}),
        "a tied head": (512, True, {"tie_word_embeddings": True}),
        "frozen weights": (4096, False, {}),
    },
    forbidden=_COUNTERS,
)
def pass_flops(trial: Trial, typical_length: int, trained: bool, changes: dict[str, Any]) -> None:
    config = _config(trial, **changes)
    batch, seq_len = trial.random.choice([5, 7]), typical_length + 8 * trial.random.randint(0, 15)
    weights, attention = _counted(config, batch, seq_len, trained=trained)
    want = weights + attention

    for_each_weight = batch * seq_len * (6 if trained else 4)
    head = for_each_weight * config["hidden_size"] * config["vocab_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    extra_keys = 2 * config["num_hidden_layers"] * config["hidden_size"] * (heads - kv_heads) * config["head_dim"]
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    one_of_each_mlp = layers * hidden * config["intermediate_size"]
    by_head = attention + for_each_weight * layers * 2 * hidden * (heads + kv_heads) * config["head_dim"]
    with_derived_heads = want - by_head + by_head * (hidden // heads) / config["head_dim"]
    with_narrow_queries = weights + attention * hidden / (heads * config["head_dim"])
    suspects = {
        "Attention's own two products are missing.": weights,
        "Count attention over all pairs of tokens, the masked ones too.": weights + attention / 2,
        "The embedding is a look-up, and takes no FLOPs.": want + head,
        "The head is a matrix product, even when it is tied.": want - head,
        "k_proj and v_proj have num_key_value_heads heads.": want + for_each_weight * extra_keys,
        "Every query head meets the keys, even where heads share them.": weights + attention * kv_heads / heads,
        "The queries are num_attention_heads * head_dim wide.": with_narrow_queries,
        "The MLP has three matrices: gate, up and down.": want - for_each_weight * one_of_each_mlp,
        "A head is head_dim wide, which need not be hidden_size / heads.": with_derived_heads,
        "That is one sequence, and there are `batch` of them.": want / batch,
        "That is for one token.": want / batch / seq_len,
        "A multiplication and an addition are two FLOPs.": want / 2,
    }
    if trained:
        suspects["That is the forward pass alone."] = want / 3
    else:
        suspects["A frozen weight needs no gradient of its own."] = 1.5 * weights + attention
        suspects["Attention has no weights to freeze: its backward costs as much as ever."] = (
            weights + 2 * attention / 3
        )
        suspects["A frozen layer still computes its input's gradient."] = weights / 2 + attention
    what = f"The FLOPs of {batch} sequences of {seq_len} tokens"
    _judge(trial.call(config, batch, seq_len, trained), want, what, suspects, 1e-3)


@exercise({"one GPU": (1, 1024), "several GPUs": (16, 1024), "long sequences": (8, 16384)}, forbidden=_COUNTERS)
def mfu(trial: Trial, gpus: int, seq_len: int) -> None:
    config = _config(trial)
    weights, attention = _counted(config, 1, seq_len)
    peak, want = trial.random.choice([312e12, 989e12]), trial.random.uniform(0.2, 0.6)
    tokens_per_second = want * gpus * peak * seq_len / (weights + attention)
    suspects = {
        "Return a fraction, and not a percentage.": 100 * want,
        "tokens_per_second is for all the GPUs together, and peak_flops for one.": want * gpus,
        "Recomputation earns nothing: that is HFU.": want * 4 / 3,
        "Those are the FLOPs of a sequence, and you need a token's.": want * seq_len,
        "Attention's FLOPs count too, and depend on seq_len.": want * weights / (weights + attention),
    }
    got = trial.call(config, seq_len, tokens_per_second, gpus, peak)
    _judge(got, want, "The MFU", suspects, 2e-3)


@exercise(
    {
        "many tokens": (4096, 4096, 2),
        "few tokens": (8, 4096, 2),
        "a narrow matrix, as in LoRA": (4096, 16, 2),
        "four bytes a value": (64, 512, 4),
    }
)
def roofline_seconds(trial: Trial, tokens: int, outputs: int, value_bytes: int) -> None:
    inputs = 128 * trial.random.randint(20, 60)
    peak, bandwidth = trial.random.uniform(300e12, 1000e12), trial.random.uniform(2e12, 3e12)
    computing = 2 * tokens * inputs * outputs / peak

    def moving(*sizes: int) -> float:
        return value_bytes * sum(sizes) / bandwidth

    x, weight, result = tokens * inputs, inputs * outputs, tokens * outputs
    all_three = moving(x, weight, result)
    suspects = {
        "The two go on together: take the slower, and not the sum.": computing + all_three,
        "It takes as long as the slower of its FLOPs and its bytes.": min(computing, all_three),
        "A multiplication and an addition are two FLOPs.": max(computing / 2, all_three),
        "The input and the result are bytes too.": max(computing, moving(weight)),
        "The input must be read.": max(computing, moving(weight, result)),
        "This is one product, and not the three of training.": max(3 * computing, all_three),
        "The result must be written.": max(computing, moving(x, weight)),
        "Each value takes value_bytes.": max(computing, all_three / value_bytes),
    }
    got = trial.call(tokens, inputs, outputs, value_bytes, peak, bandwidth)
    what = f"The seconds of [{tokens}, {inputs}] @ [{inputs}, {outputs}]"
    _judge(got, max(computing, all_three), what, suspects, 1e-6)


def _spans(rng: random.Random, count: int, longest: float, *, apart: bool) -> Spans:
    if apart:
        edges = sorted(rng.uniform(0, 100) for _ in range(2 * count))
        return list(zip(edges[::2], edges[1::2], strict=True))
    starts = [rng.uniform(0, 100) for _ in range(count)]
    spans = [(start, start + rng.uniform(0.1, longest)) for start in starts]
    inside = [(start + (end - start) / 4, start + (end - start) / 2) for start, end in spans[::2]]
    return spans + inside


def _time_when(communication: Spans, computation: Spans, *, computing: bool) -> float:
    """Add up the time during which communication runs, with computation beside it or without.

    Nothing starts or ends between two neighbouring edges, so it is enough to look at the middle of each piece.
    """
    edges = sorted(edge for span in communication + computation for edge in span)

    def is_running(spans: Spans, moment: float) -> bool:
        return any(start < moment < end for start, end in spans)

    pieces = [(end - start, (start + end) / 2) for start, end in itertools.pairwise(edges)]
    return sum(n for n, at in pieces if is_running(communication, at) and is_running(computation, at) == computing)


@exercise(
    {
        "tidy intervals": (6, 8, True, True),
        "operations inside operations": (6, 16, True, False),
        "collectives that overlap": (14, 12, False, False),
        "one list is empty": (10, 0, False, False),
    }
)
def exposed_time(trial: Trial, collectives: int, operations: int, sends_apart: bool, computes_apart: bool) -> None:
    communication = _spans(trial.random, collectives, 12, apart=sends_apart)
    computation = _spans(trial.random, operations, 8, apart=computes_apart)

    def observe(answer: Any, rank: int) -> Any:
        given = list(communication), list(computation)
        return answer(*given), given == (communication, computation), answer([], list(communication))

    got, is_unchanged, with_no_communication = trial.run(observe)[0]
    exposed, hidden = (_time_when(communication, computation, computing=state) for state in (False, True))
    shared = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in communication for b in computation)
    suspects = {
        "That is the hidden time.": hidden,
        "That is all the communication, hidden or not.": exposed + hidden,
        "Where intervals of one list overlap, count that time once.": sum(b - a for a, b in communication) - shared,
    }
    same(got, exposed, "The exposed time", suspects=suspects, tolerance=1e-6)
    same(with_no_communication, 0, "With no communication, the exposed time")
    demand(is_unchanged, "Leave the lists as they are: sorted() makes a copy.")


@exercise({strategy: (strategy,) for strategy in ("ddp", "fsdp", "fsdp-no-reshard")})
def fewest_tokens(trial: Trial, strategy: str) -> None:
    world_size = trial.random.choice([3, 5, 8])
    flops, link = trial.random.uniform(1e14, 6e14), trial.random.uniform(1e10, 4e11)
    sizes = (2, 4, 1)  # of a gradient: with the last, forward is the busier
    ring = (world_size - 1) / world_size

    def sent(gradient_bytes: int, all_reduce: int = 2) -> tuple[float, float]:
        """Return the bytes that are sent for one weight, in forward and in backward."""
        if strategy == "ddp":
            return 0, all_reduce * gradient_bytes
        return 2, gradient_bytes + (2 if strategy == "fsdp" else 0)

    def tokens(bytes_sent: tuple[float, float], backward_flops: int = 4, ring: float = ring) -> float:
        """Return the number of tokens at which the pass with more traffic computes for as long as it sends."""
        return max(bytes_sent[0] / 2, bytes_sent[1] / backward_flops) * ring * flops / link

    want = [tokens(sent(size)) for size in sizes]
    suspects = {
        "A ring sends (n - 1) / n of a tensor.": [tokens(sent(size), ring=1) for size in sizes],
        "An all-reduce sends twice what a reduce-scatter does.": [tokens(sent(size, 1)) for size in sizes],
        "A gradient takes gradient_bytes.": [tokens(sent(2)) for _ in sizes],
        "Backward takes 4 FLOPs for each weight and token.": [tokens(sent(size), 2) for size in sizes],
        "Backward has 4 of the 6 FLOPs, and forward cannot hide its traffic.": [
            tokens((0, sum(sent(size))), 6) for size in sizes
        ],
        "Forward must hide its all-gather too.": [tokens((0, sent(size)[1])) for size in sizes],
    }
    got = trial.run(lambda answer, rank: [answer(strategy, world_size, flops, link, size) for size in sizes])[0]
    demand(all(isinstance(count, int | float) for count in got), "Return a number of tokens.")
    hint = next((hint for hint, wrong in suspects.items() if close(got, wrong, 1e-6)), "")
    for size, count, right in zip(sizes, got, want, strict=True):
        is_rounded = count == round(count) and abs(count - right) < 1
        demand(
            close(count, right, 1e-6),
            f"With {world_size} ranks, C / W = {flops / link:,.1f} and gradients of {size} byte(s): got {count:,.1f} "
            f"tokens, and expected {right:,.1f}. {'Do not round.' if is_rounded else hint}".strip(),
        )


def _simulated_step(forward: float, collective: float, optimizer: float, run: dict[str, Any], overlap: bool) -> float:
    """Simulate the brief's step, one pass after another.

    The times are seconds, and `collective` is one all-gather's.
    """
    clock = 0.0
    is_sharded = run["strategy"] == "fsdp"
    for passes_left in reversed(range(run["grad_accum"])):
        backward = 2 * forward + (forward if run["checkpointing"] else 0)
        in_forward = collective if is_sharded else 0
        in_backward = 2 * collective if is_sharded or not passes_left else 0
        for computing, sending in ((forward, in_forward), (backward, in_backward)):
            clock += max(computing, sending) if overlap else computing + sending
    return clock + (optimizer / run["world_size"] if is_sharded else optimizer)


@exercise(
    {
        # strategy, world size, passes, checkpointing, overlap, and one all-gather's time against one forward's
        "one rank": ("ddp", 1, 1, False, True, 1),
        "DDP with accumulation": ("ddp", 4, 3, False, False, 1),
        "DDP with checkpointing": ("ddp", 3, 2, True, False, 0.7),
        "DDP on a slow link": ("ddp", 3, 2, False, True, 2),
        "FSDP with accumulation": ("fsdp", 2, 3, False, False, 1),
        "FSDP on a fast link": ("fsdp", 4, 1, False, True, 0.4),
        "FSDP with checkpointing": ("fsdp", 3, 2, True, True, 1.25),
    },
    forbidden=_COUNTERS,
)
def step_seconds(
    trial: Trial, strategy: str, world_size: int, passes: int, checkpointing: bool, overlap: bool, slowness: float
) -> None:
    config = _config(trial)
    batch, seq_len = trial.random.randint(2, 4), 512 * trial.random.randint(2, 6)
    run = {"strategy": strategy, "world_size": world_size, "batch": batch, "seq_len": seq_len}
    run |= {"grad_accum": passes, "checkpointing": checkpointing}
    params = planner.load_shape(config).total_params
    flops, value_bytes = trial.random.uniform(1e14, 5e14), 2 if overlap else 4
    forward = sum(_counted(config, batch, seq_len)) / 3 / flops
    # The speeds are chosen so that each part is large enough to be missed.
    ring, optimizer = (world_size - 1) / world_size, forward * trial.random.uniform(1, 2)
    link = (ring or 1) * params * value_bytes / (slowness * forward * trial.random.uniform(0.95, 1.05))
    machine = {
        "flops": flops,
        "memory": 28 * params / optimizer,
        "link": link,
        "value_bytes": value_bytes,
        "overlap": overlap,
    }
    collective = ring * params * value_bytes / link

    def step(
        collective: float = collective, optimizer: float = optimizer, overlap: bool = overlap, **changes: Any
    ) -> float:
        return _simulated_step(forward, collective, optimizer, run | changes, overlap)

    on_the_wrong_share = optimizer * world_size if strategy == "fsdp" else optimizer / world_size
    without_embedding = 1 - config["hidden_size"] * config["vocab_size"] / params
    suspects = {
        "The optimizer's time is missing.": step(optimizer=0),
        "A rank updates all the parameters under DDP, and only its shard under FSDP.": step(
            optimizer=on_the_wrong_share
        ),
        "The optimizer runs once in a step.": step(optimizer=passes * optimizer),
        "A ring sends (n - 1) / n of a tensor.": step(collective=params * value_bytes / link),
        "The embedding is sent and updated too.": step(collective * without_embedding, optimizer * without_embedding),
        "Look at machine['overlap'].": step(overlap=not overlap),
        "Checkpointing repeats the forward pass.": step(checkpointing=False),
        "The optimizer moves 28 bytes, whatever value_bytes is.": step(optimizer=optimizer * value_bytes / 4),
        "There are grad_accum passes.": step(grad_accum=1),
        "DDP reduces only in the last pass.": passes * step(optimizer=0, grad_accum=1) + step() - step(optimizer=0),
    }
    if overlap:
        sending = (3 * passes if strategy == "fsdp" else 2) * collective
        pooled = max(sending, step(collective=0, optimizer=0)) + step() - step(optimizer=0)
        suspects["Forward cannot hide backward's traffic, nor one pass another's."] = pooled
    suspects["Some communication is missing: backward sends the model twice over."] = step(collective=0)
    if strategy == "ddp":
        suspects["An all-reduce sends twice what an all-gather does."] = step(collective=collective / 2)
    _judge(trial.call(config, run, machine), step(), f"The seconds of {run}", suspects, 0.01)


_PRICES = {"L40S": 1.0, "A100-80GB": 1.3, "H100": 3.9}
_BRIEF = {"seq_len": 4096, "tokens": 500_000_000, "network_gbps": 100}
_CHOICES = ("gpu", "gpus", "strategy", "batch", "grad_accum", "checkpointing", "reshard", "shard_size", "optimizer")
_SEQUENCES, _MOST_GPUS, _HOURS, _MARGIN = 64, 16, 4, 0.15


@functools.cache
def _least_cost() -> float:
    costs = []
    for (gpu, price), gpus, batch, checkpointing in itertools.product(
        _PRICES.items(), (2, 4, 8, 16), (1, 2, 4, 8), (True, False)
    ):
        if _SEQUENCES % (gpus * batch):
            continue
        sizes = {
            "gpus": gpus,
            "batch": batch,
            "grad_accum": _SEQUENCES // (gpus * batch),
            "checkpointing": checkpointing,
        }
        first = planner.plan("Qwen3-8B", gpu=gpu, price=price, optimizer="adamw-fused", **sizes, **_BRIEF)
        for plan in search.compare(first):
            for variant in (plan, plan.but(reshard=False)):
                if variant.is_approved and variant.hours and variant.cost and variant.hours <= _HOURS:
                    costs.append(variant.cost)
    return min(costs)


@exercise({"it fits": (False, False), "it is on time": (True, False), "it is cheap too": (True, True)})
def cheapest_on_time(trial: Trial, on_time: bool, cheap: bool) -> None:
    got = trial.call()
    demand(
        isinstance(got, dict) and {"gpu", "gpus"} <= got.keys(), "Return a dict with gpu, gpus and your other options."
    )
    for name in got:
        demand(name in _CHOICES, f"{name} is not yours to choose here. You may set {', '.join(_CHOICES)}.")
    card = planner.cards.name_of(got["gpu"]) or ""
    demand(card in _PRICES, f"The cards on offer are {', '.join(_PRICES)}.")
    try:
        plan = planner.plan("Qwen3-8B", price=_PRICES[card], **got, **_BRIEF)
    except UserError as error:
        raise Wrong(str(error)) from None
    setup = plan.setup
    demand(setup.gpus <= _MOST_GPUS, f"You can rent up to {_MOST_GPUS} GPUs.")
    demand(setup.optimizer in ("adamw", "adamw-fused"), "The optimizer must be adamw or adamw-fused.")
    taken = setup.gpus * setup.batch * setup.grad_accum
    demand(taken == _SEQUENCES, f"A step must take {_SEQUENCES} sequences, and GPUs x batch x grad_accum is {taken}.")
    demand(plan.refusal is None, f"It cannot run, because {plan.refusal}.")
    demand(plan.fits, advice.on_memory(plan))
    assert plan.hours and plan.cost
    if on_time:
        demand(plan.hours <= _HOURS, f"It takes {plan.hours:.1f} hours. Its bottleneck: {plan.bottleneck}.")
    if cheap:
        demand(
            plan.cost <= (1 + _MARGIN) * _least_cost(),
            f"It costs {plan.cost:.0f}, which is {plan.cost / _least_cost() - 1:.0%} more than the least. "
            f"Its MFU is {plan.mfu:.0%}: look at what its step spends beside the matrix products, and at the card's price.",
        )
