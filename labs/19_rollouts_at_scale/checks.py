"""The checks of this lab's exercises. The last rank is the generator, and the others are the trainers."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, demand, same
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.faults import RankError
from labkit.ranks.recording import span

from ..common.checks import digits

Tensor = torch.Tensor


@exercise({"one row": (1, 5000), "many long rows": (60, 9000), "very many short rows": (3000, 3)}, small=(2, 10))
def decode_seconds(trial: Trial, rows: int, longest: int) -> None:
    chance = trial.random
    model = {
        "params": chance.uniform(3e9, 30e9),
        "layers": chance.randint(20, 60),
        "kv_heads": chance.choice([3, 4, 6]),
        "head_dim": chance.choice([64, 96, 256]),
    }
    card = {"flops": chance.uniform(2e14, 9e14), "bandwidth": chance.uniform(1e12, 4e12)}
    lengths = [chance.randint(longest // 3, longest) for _ in range(rows)]
    weights = 2 * model["params"] / card["bandwidth"]
    cache = 4 * model["layers"] * model["kv_heads"] * model["head_dim"] * sum(lengths) / card["bandwidth"]
    computing = 2 * model["params"] * rows / card["flops"]
    suspects = {
        "Reading and computing overlap, so take the larger of the two times.": weights + cache + computing,
        "The KV cache must be read too.": weights,
        "Each layer stores a key and a value, and each number has 2 bytes.": weights + cache / 2,
        "A weight has 2 bytes.": weights / 2 + cache,
        "All the rows share one reading of the weights.": rows * weights + cache,
        "The weights and the cache come from the same memory, so their times add up.": max(weights, cache),
        "With this many rows, the arithmetic takes longer than the reading.": weights + cache,
        "A token costs 2 FLOPs for each parameter.": computing / 2,
    }
    same(
        trial.call(model, card, lengths),
        max(weights + cache, computing),
        "The seconds",
        suspects=suspects,
        tolerance=1e-6,
    )


def _continuous(lengths: list[int], slots: int) -> list[int]:
    free_at, starts = [0] * slots, []
    for length in lengths:
        starts.append(free_at[0])
        heapq.heapreplace(free_at, free_at[0] + length)
    return starts


def _static(lengths: list[int], slots: int) -> list[int]:
    longest = [max(lengths[first : first + slots]) for first in range(0, len(lengths), slots)]
    return [sum(longest[: number // slots]) for number in range(len(lengths))]


@exercise(
    {
        "static batching": (11, 3, False),
        "continuous batching": (12, 4, True),
        "more places than requests": (2, 5, True),
    },
    small=(5, 2, True),
)
def start_steps(trial: Trial, requests: int, slots: int, continuous: bool) -> None:
    lengths = trial.random.sample(range(1, 30), requests)
    lengths[0] = 40  # so that taking the places in turn is wrong
    static, flowing = _static(lengths, slots), _continuous(lengths, slots)
    in_turn = [sum(lengths[number % slots : number : slots]) for number in range(requests)]
    want = flowing if continuous else static
    suspects = {
        "That is static batching.": static,
        "That is continuous batching.": flowing,
        "A request takes the place that is free first, and not the next place in turn.": in_turn,
        "Return the steps at which the requests start, and not those at which they end.": [
            start + length for start, length in zip(want, lengths, strict=True)
        ],
    }
    same(
        trial.call(lengths, slots, continuous),
        want,
        f"The starts for the lengths {lengths} on {slots} places",
        suspects=suspects,
    )


@exercise(
    {"two trainers": (2, 12), "three trainers, with a remainder": (3, 20), "fewer rollouts than trainers": (3, 2)}
)
def hand_over(trial: Trial, trainers: int, count: int) -> None:
    # Every trainer's turn in the first half is long, so neither dealing in turn nor cutting into blocks is even.
    lengths = [
        trial.random.randint(*(40, 50) if n % trainers == 0 and n < 0.7 * count else (1, 4)) for n in range(count)
    ]
    # The tokens rise with the rollout's number, so an answer that sorts by the tokens leaves the order as it is.
    rollouts = [{"prompt": [n], "completion": [3 + n] * length, "advantage": n / 7} for n, length in enumerate(lengths)]
    *shares, kept = trial.run(lambda answer, rank: answer(rollouts if rank == trainers else None), trainers + 1)
    demand(kept == [], f"On the generator, return an empty list. You returned {kept!r:.80}.")
    for rank, share in enumerate(shares):
        is_sound = isinstance(share, list) and all(isinstance(one, dict) for one in share)
        demand(is_sound, f"Trainer {rank} must return a list of rollouts. The scatter puts that list inside `output`.")
    arrived = [one for share in shares for one in share]
    demand(len(arrived) == count, f"The generator had {count} rollouts, and the trainers got {len(arrived)} in all.")
    demand(all(one in arrived for one in rollouts), "A rollout is missing, or has been changed.")
    counts = [len(share) for share in shares]
    demand(max(counts) - min(counts) <= 1, f"The trainers got {counts} rollouts. These may differ by at most 1.")
    tokens = [sum(len(one["completion"]) for one in share) for share in shares]
    demand(
        max(tokens) - min(tokens) <= max(lengths),
        f"The trainers got {tokens} tokens, and the longest completion has {max(lengths)}. Sort by length before you deal.",
    )


def _fewest_buckets(sizes: list[int], budget: int) -> int:
    count, room = 0, -1
    for size in sizes:
        if size > room:
            count, room = count + 1, budget
        room -= size
    return count


@exercise(
    {"small tensors": ("small",), "buckets that are exactly full": ("full",), "tensors above the budget": ("large",)}
)
def weight_buckets(trial: Trial, kind: str) -> None:
    budget = trial.random.randint(20, 40)
    sizes = {
        "small": [trial.random.randint(1, budget // 2) for _ in range(25)],
        "full": [budget - 5, 5, 1, budget - 1, 1, budget, 1],
        "large": [3 * budget, 1, 2, budget + 1, 2 * budget, 3, 4],
    }[kind]
    got = trial.call(sizes, budget)
    demand(
        isinstance(got, list) and all(isinstance(bucket, list) for bucket in got), "Return a list of lists of indices."
    )
    case = f"For the sizes {sizes} and the budget {budget}, you returned {got}."
    demand(all(got), f"{case} A bucket is empty.")
    demand(
        [index for bucket in got for index in bucket] == list(range(len(sizes))),
        f"{case} Every index must appear once, in order.",
    )
    for bucket in got:
        filled = sum(sizes[index] for index in bucket)
        demand(
            filled <= budget or len(bucket) == 1,
            f"{case} The bucket {bucket} holds {filled} bytes. Test before you add a tensor.",
        )
    fewest = _fewest_buckets(sizes, budget)
    demand(len(got) == fewest, f"{case} {fewest} buckets are enough. A bucket may be exactly full.")


@exercise(
    {
        "two trainers": (2, torch.float32, False, 9_000),
        "a bf16 generator, and tied weights": (3, torch.bfloat16, True, 3_000),
        "one trainer": (1, torch.float32, False, 5_000),
    },
)
def sync_weights(trial: Trial, trainers: int, dtype: torch.dtype, is_tied: bool, budget: int) -> None:
    trained, old = (digits.model(num_hidden_layers=12, tie_word_embeddings=is_tied) for _ in range(2))
    want, old = digits.flat(trained.parameters()), old.to(dtype)

    def observe(answer: Any, rank: int) -> Any:
        mesh = dist.DeviceMesh("cpu", list(range(trainers)))
        model = old if rank == trainers else digits.shard(copy.deepcopy(trained), mesh)
        places = [p.data_ptr() for p in model.parameters()]
        with memory.Tracker(model) as tracker, span("sync"):
            before = tracker.current
            answer(model, budget, dtype)
        is_in_place = places == [p.data_ptr() for p in model.parameters()]
        return digits.flat(model.parameters()), tracker.peak - before, is_in_place

    try:
        got = trial.run(observe, trainers + 1, preload=digits.PRELOAD)
    except RankError as error:
        if error.reason != "exception":
            error.args = (f"All the trainers must gather each weight, but only one of them may send it.\n{error}",)
        raise
    weights, _, is_in_place = got[-1]
    suspects = {"They have not changed. Copy what you receive into them.": digits.flat(old.parameters())}
    same(weights, want.to(dtype), "The generator's weights", suspects=suspects)
    demand(is_in_place, "The generator's weights are new tensors. Copy into the existing ones.")
    for rank, (own, _, _) in enumerate(got[:-1]):
        demand(own.dtype == want.dtype and own.equal(want), f"The weights of trainer {rank} have been changed.")

    sizes = [p.numel() * dtype.itemsize for p in trained.parameters()]
    messages = [call.bytes for call in trial.calls(rank=trainers, within="sync") if call.kind != "barrier"]
    demand(
        sum(messages) <= sum(sizes),
        f"The generator received {sum(messages):,} bytes, and its weights have {sum(sizes):,}. Send each weight once, as dtype.",
    )
    demand(
        max(messages) <= max(budget, *sizes), f"A message had {max(messages):,} bytes, and the budget is {budget:,}."
    )
    fewest = _fewest_buckets(sizes, budget)
    demand(
        len(messages) <= fewest,
        f"The generator received {len(messages)} messages, and {fewest} buckets are enough. Count a weight's bytes in dtype.",
    )
    for rank, (_, extra, _) in enumerate(got):
        demand(
            extra < 8 * budget,
            f"Rank {rank} held {extra / budget:.0f} buckets' worth of memory at once. Gather and send one bucket at a time.",
        )


@exercise({"an up-to-date generator": (0, 6), "an old generator": (2, 11)}, forbidden=("trl",))
def corrected_loss(trial: Trial, spread: float, tokens: int) -> None:
    generator_logps, advantages, upstream = trial.randn(3, tokens)
    generator_logps, cap = -generator_logps.abs() - 3, trial.random.uniform(2.3, 4)
    ratios = (spread * torch.linspace(-1, 1, tokens, dtype=torch.float64)).exp()
    logps = generator_logps + ratios.log()

    def observe(answer: Any, rank: int) -> Any:
        own = logps.clone().requires_grad_()
        losses = answer(own, generator_logps, advantages, cap)
        demand(isinstance(losses, Tensor) and losses.shape == logps.shape, "Return one loss for each token.")
        demand(losses.requires_grad, "No gradient can flow back. Detach logps only inside the ratio.")
        losses.backward(upstream)
        return own.grad / upstream

    truncated, is_below = ratios.clamp(max=cap), ratios < cap
    factors = {
        "The ratio is missing.": torch.ones(tokens),
        "The ratio is not cut at cap.": ratios,
        "Use the argument cap. It is not always 2.": ratios.clamp(max=2),
        "Cut the ratio only from above.": ratios.clamp(1 / cap, cap),
        "The ratio has the trainers' probability on top.": (1 / ratios).clamp(max=cap),
        "Autograd has passed through the ratio too. Detach it.": truncated + is_below * ratios * logps,
        "A token with a truncated ratio must keep its gradient.": is_below * ratios,
        "A loss is the negative of what we want to raise. Change the sign.": -truncated,
    }
    suspects = {hint: -factor * advantages for hint, factor in factors.items()}
    same(trial.run(observe)[0], -truncated * advantages, "The gradient of logps", suspects=suspects)


class _PretendRun:
    """One rank's three jobs. A number stands for the weights: the updates that have been made to them."""

    def __init__(self, steps: int, lag: int, meet: bool) -> None:
        self.steps, self.lag = steps, lag
        self.is_generator = dist.get_rank() == dist.get_world_size() - 1
        self.version = torch.tensor(-1 if self.is_generator else 0)
        self.log: list[Any] = []
        # The two jobs that must overlap wait for each other in this group. If they cannot overlap, that is a deadlock.
        self.meeting = dist.new_group() if meet else None

    def generate(self, batch: int) -> list[dict[str, Any]]:
        demand(self.is_generator, "A trainer has called generate. Only the generator may.")
        self.log.append([batch, int(self.version)])
        if self.meeting and batch >= self.lag:
            dist.barrier(self.meeting)
        return [{"prompt": [batch], "completion": [3] * (1 + row)} for row in range(6)]

    def train(self, share: list[dict[str, Any]]) -> None:
        demand(not self.is_generator, "The generator has called train. Only the trainers may.")
        if self.meeting and len(self.log) + self.lag < self.steps:
            dist.barrier(self.meeting)
        self.log.append([one["prompt"][0] for one in share])
        self.version += 1

    def sync(self) -> None:
        dist.broadcast(self.version, src=0)


@exercise({"one step behind": (2, 4, 1), "three steps behind": (3, 7, 3), "a lag beyond the last step": (1, 2, 4)})
def asynchronous_loop(trial: Trial, trainers: int, steps: int, lag: int) -> None:
    def observer(meet: bool) -> Callable[[Any, int], Any]:
        def observe(answer: Any, rank: int) -> Any:
            run = _PretendRun(steps, lag, meet)
            answer(steps, lag, run.generate, run.train, run.sync)
            return run.log

        return observe

    *trained, generated = trial.run(observer(meet=False), trainers + 1)
    batches = [batch for batch, _ in generated]
    demand(batches == list(range(steps)), f"With {steps} steps, the generator sampled the batches {batches}.")
    for batch, version in generated:
        demand(
            version >= 0, f"Batch {batch} was sampled before the generator had the trainers' weights. Call sync first."
        )
        wanted = max(0, batch - lag)
        demand(
            version == wanted,
            f"With lag {lag}, batch {batch} was sampled after {version} update(s), and should be after {wanted}.",
        )
    for rank, shares in enumerate(trained):
        wanted_shares = [[step] * (6 // trainers) for step in range(steps)]
        demand(
            shares == wanted_shares,
            f"Trainer {rank}'s updates used rollouts of the batches {shares}, and should use {wanted_shares}.",
        )
    try:
        trial.run(observer(meet=True), trainers + 1)
    except RankError as error:
        raise Wrong(
            "The results are right, but the two sides do not overlap. "
            "No hand_over and no sync may come between the start of train on batch k and the start of generate(k + lag)."
        ) from error


def _batch_with(trial: Trial, fault: str, strength: float) -> list[Tensor]:
    """Sample from random logits, and return each rollout's gaps. `strength` runs from 0 to 1."""
    rows = trial.random.randint(30, 60)
    logits = 2 * torch.randn(rows, 12, 30)  # the trainers'
    of_generator = logits
    if fault == "bf16":
        of_generator = logits + (0.002 + 0.018 * strength) * torch.randn_like(logits)
    if fault == "stale weights":
        of_generator = logits + (0.055 + 0.8 * strength**2) * torch.randn_like(logits)
    if fault == "top-p":
        if strength < 0.7:
            sure_rows = rows - 1 if strength == 0 else 1  # With so many, the mean gap is tiny.
            logits[:sure_rows, :, 0] = 40  # The model is sure of these rollouts.
        ordered, order = logits.softmax(dim=2).sort(dim=2, descending=True)
        is_dropped = ordered.cumsum(dim=2) - ordered >= 0.99 - 0.49 * strength
        of_generator = logits.masked_fill(is_dropped.scatter(2, order, is_dropped), -torch.inf)
    tokens = torch.distributions.Categorical(logits=of_generator).sample()[..., None]
    gaps = (of_generator.log_softmax(dim=2) - logits.log_softmax(dim=2)).gather(2, tokens).squeeze(2)
    gaps += 4e-5 * (torch.rand_like(gaps) - 0.5)  # fp32's rounding
    if fault == "re-tokenizing":
        for row in trial.random.sample(range(rows), 1 + round(strength * (rows - 2))):
            gaps[row, 2] = 1.2 + 8 * strength * trial.random.random()
            if strength > 0.3:  # The tokens after the changed one have another context too.
                gaps[row, 3:] = 2 * torch.randn(9)
    if fault == "top-p" and strength == 0:
        gaps[-1] = gaps[-1].clamp(max=1e-3)
    return [gap[: trial.random.randint(5, 12)] for gap in gaps]


_SIGNS = {
    "no fault": "Every gap in it is below 1e-4 in size.",
    "stale weights": "Every rollout in it has gaps, in both directions, and their mean size is above 0.03.",
    "bf16": "Its gaps go in both directions, and their mean size is below 0.02.",
    "top-p": "Some of its gaps are above 1e-4. None is negative, beyond the rounding, and none is above 1.",
    "re-tokenizing": "Some of its rollouts have no gap, and others have a gap above 1.",
}


@exercise({fault: (fault,) for fault in _SIGNS})
def diagnose_gap(trial: Trial, fault: str) -> None:
    """Each case also has a batch of another kind, so that one fixed name earns nothing."""
    other = "top-p" if fault == "no fault" else "no fault"
    faults = [fault] * 5 + [other]
    batches = [
        _batch_with(trial, name, strength) for name, strength in zip(faults, [0, 0.2, 0.5, 0.8, 1, 0.5], strict=True)
    ]
    got = trial.run(lambda answer, rank: [answer(gaps) for gaps in batches])[0]
    for name, wanted, gaps in zip(got, faults, batches, strict=True):
        every = torch.cat(gaps)
        figures = f"a mean size of {every.abs().mean():.2g}, from {every.min():.2g} to {every.max():.2g}"
        demand(
            name == wanted,
            f"Each case has batches of two kinds. One batch's gaps have {figures}. "
            f"You called it {name!r}, and it is {wanted!r}. {_SIGNS[wanted]}",
        )


@exercise(
    {
        "two sides that can be balanced": ("balanced",),
        "the trainers need memory": ("memory",),
        "the longest answer decides": ("longest",),
    }
)
def split_gpus(trial: Trial, kind: str) -> None:
    chance = trial.random
    # In the last two, the whole number that is nearest to the ideal split is not the best one.
    for gpus, generating_share in [(16, 0.7), (40, 0.98), (24, 0.01), (5, 0.5), (4, 0.645), (8, 0.17)]:
        total = chance.uniform(1000, 3000)
        generating, training = total * generating_share * chance.uniform(0.98, 1), total * (1 - generating_share)
        longest = 3 * total / gpus if kind == "longest" else 1.0
        fewest = gpus // 2 + 1 if kind == "memory" else 1
        times = {g: max(generating / g, longest, training / (gpus - g)) for g in range(1, gpus - fewest + 1)}
        seconds = min(times.values())
        equally_good = [g for g in times if times[g] == seconds]
        what = f"split_gpus({gpus}, {generating:.1f}, {training:.1f}, {longest:.1f}, {fewest})"
        got = trial.call(gpus, generating, training, longest, fewest)
        demand(
            isinstance(got, list | tuple) and len(got) == 2 and got[0] % 1 == 0,
            "Return the number of generators first, as a whole number, and then the seconds of a step.",
        )
        demand(
            got[0] in times,
            f"{what} gave {got[0]} generators. There must be at least one, and at least {fewest} trainer(s).",
        )
        hint = f"Your number makes a step take {times[got[0]]:.1f} seconds, and that one {seconds:.1f}."
        if got[0] in equally_good:
            hint = "Because of the longest answer, several numbers are equally good. Return the smallest."
        demand(got[0] == equally_good[0], f"{what} gave {got[0]} generators, and should give {equally_good[0]}. {hint}")
        both_sides = generating / got[0], training / (gpus - got[0])
        suspects = {
            "The generators cannot be faster than the longest answer.": max(both_sides),
            "The two sides overlap, so a step takes the largest of the three times.": sum(both_sides),
        }
        same(got[1], seconds, f"The seconds of {what}", suspects=suspects, tolerance=1e-6)
