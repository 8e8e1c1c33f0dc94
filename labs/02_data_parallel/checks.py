"""The checks of this lab's exercises."""

from __future__ import annotations

import copy
import itertools
import math
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DistributedSampler

from labkit.checks.catalogue import exercise
from labkit.checks.compare import Wrong, close, demand, same, same_on_all
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.recording import span

from ..common.checks import models, pretend_gpus, scripts
from ..common.checks.fine_tunes import FineTune

_DDP = ("torch.nn.parallel.distributed",)
_SUMMED = "Summed, not averaged?"
_ALONE = "These are rank 0's own gradients: nothing from the other ranks reached p.grad."


@exercise(
    {"a size that divides": (2, 0, 0), "a later epoch": (3, 2, 3), "a size that does not divide": (4, 1, 0)},
    forbidden=("torch.utils.data.distributed",),
)
def shard_indices(trial: Trial, world_size: int, left_over: int, epoch: int) -> None:
    size = world_size * trial.random.randint(6, 12) + left_over
    got = trial.run(lambda answer, _: [answer(size, rank, world_size, epoch) for rank in range(world_size)])[0]
    got = [shard.tolist() if isinstance(shard, torch.Tensor) else shard for shard in got]

    def library(rank: int, epoch: int) -> list[int]:
        sampler: Any = DistributedSampler(range(size), world_size, rank)  # type: ignore[arg-type]
        sampler.set_epoch(epoch)
        return list(sampler)

    lengths = [len(shard) for shard in got]
    each = len(library(0, epoch))
    if sum(lengths) == size:
        advice = "Pad the order."
    else:
        advice = f"That makes {sum(lengths)}. The next multiple of {world_size} from {size} is {each * world_size}."
    demand(
        len(set(lengths)) == 1,
        f"Of {size} examples the ranks got {lengths}, so some would wait for ever. {advice}",
    )
    demand(
        lengths[0] <= each,
        f"Of {size} examples each rank got {lengths[0]}. {advice} So {each} for each rank are enough.",
    )
    seen = {index for shard in got for index in shard}
    demand(
        len(seen) == size,
        f"Only {len(seen)} of {size} examples were handed out. "
        + ("Pad the order, do not cut it." if sum(lengths) < size else "The ranks' shares overlap."),
    )
    dealt = torch.tensor([library(rank, epoch) for rank in range(world_size)])  # [ranks, examples of each]
    order = dealt.T.flatten().tolist()  # as shuffled, before the dealing
    for rank in range(world_size):
        suspects = {
            "That is the order of epoch 0: seed the generator with the epoch.": library(rank, 0),
            "Deal the indices like cards, not in blocks.": order[rank * lengths[0] : (rank + 1) * lengths[0]],
            "The order is not shuffled.": list(range(rank, size, world_size)),
        }
        same(got[rank], library(rank, epoch), f"Rank {rank}'s indices", suspects=suspects)


@exercise(
    {"two ranks": (2, "plain"), "a frozen weight, three ranks": (3, "frozen"), "buffers": (2, "buffers")},
    forbidden=_DDP,
)
def broadcast_state(trial: Trial, world_size: int, kind: str) -> None:
    replicas = [models.mlp(kind) for _ in range(world_size)]
    if kind == "buffers":
        for replica in replicas:
            replica.register_buffer("running_mean", trial.randn(4))

    def observe(answer: Any, rank: int) -> Any:
        answer(replicas[rank])
        return dict(replicas[rank].state_dict())

    got = trial.run(observe, world_size)
    for rank in range(world_size):
        for name, want in replicas[0].state_dict().items():
            if name == "running_mean":
                untouched = "It is a buffer, which model.parameters() does not list."
            elif kind == "frozen" and name == "0.weight":
                untouched = "A frozen weight never trains, so nothing else will ever make it equal."
            else:
                untouched = "It still has this rank's own values."
            values = [replica.state_dict()[name] for replica in replicas]
            suspects = {
                untouched: values[rank],
                "Copy rank 0's values; do not average.": torch.stack(values).mean(0),
            }
            suspects["The source must be rank 0."] = values[-1]
            same(got[rank][name], want, f"{name} on rank {rank}", suspects=suspects)


@exercise(
    {
        "two ranks": (2, "plain"),
        "one weight in two layers, three ranks": (3, "tied"),
        "a frozen weight": (2, "frozen"),
        "a layer that only one rank used": (2, "unused"),
    },
    forbidden=_DDP,
)
def average_gradients(trial: Trial, world_size: int, kind: str) -> None:
    model = models.mlp(kind)
    xs = models.batches(world_size)

    def loss(network: nn.Sequential, rank: int) -> torch.Tensor:
        return models.loss(network[:-2] if kind == "unused" and rank == 1 else network, xs[rank])

    def observe(answer: Any, rank: int) -> Any:
        loss(model, rank).backward()
        answer(model)
        return models.gradients(model)

    def alone(ranks: range, scale: float) -> Any:
        network = copy.deepcopy(model)
        for rank in ranks:
            (scale * loss(network, rank)).backward()
        return models.gradients(network)

    got = trial.run(observe, world_size)
    demand(kind != "frozen" or got[0]["0.weight"] is None, "A frozen weight was given a gradient: skip it.")
    suspects = {_SUMMED: alone(range(world_size), 1), _ALONE: alone(range(1), 1)}
    same_on_all(got, alone(range(world_size), 1 / world_size), "The gradients", suspects=suspects)


@exercise(
    {
        "equal sizes": ([4, 4, 4, 4, 4, 4], 8, None),
        "a bucket that is not full": ([3, 2, 6, 1, 5, 2], 8, None),
        "a parameter larger than the cap": ([2, 3, 30, 1, 20], 8, None),
        "a frozen parameter": ([4, 4, 4, 4, 4], 8, 3),
    }
)
def make_buckets(trial: Trial, lengths: list[int], cap: int, frozen: int | None) -> None:
    unit = trial.random.randint(2, 9)
    dtype = trial.random.choice([torch.bfloat16, torch.float64]) if frozen else torch.float32
    parameters = [
        nn.Parameter(torch.zeros(n, unit, dtype=dtype), requires_grad=i != frozen) for i, n in enumerate(lengths)
    ]
    unit_bytes = unit * dtype.itemsize

    def observe(answer: Any, rank: int) -> Any:
        places = {id(p): i for i, p in enumerate(parameters)}
        return [[places[id(p)] for p in bucket] for bucket in answer(list(parameters), cap * unit_bytes)]

    got = trial.run(observe)[0]
    told = (
        f"With parameters of {[p.nbytes for p in parameters]} bytes and a cap of {cap * unit_bytes}, you made {got}. "
    )
    flat = [i for bucket in got for i in bucket]
    want = [i for i in reversed(range(len(lengths))) if i != frozen]
    demand(frozen not in flat, told + "A frozen parameter gets no gradient, so its bucket would never fill.")
    demand(len(flat) == len(want) or flat != want[: len(flat)], told + "The last bucket is missing.")
    demand(sorted(flat) == sorted(want), told + "Each parameter belongs in exactly one bucket.")
    demand(flat == want, told + "Backward reaches the last parameter first, so go in reverse.")
    demand(all(got), told + "One bucket is empty.")
    sizes = [sum(lengths[i] for i in bucket) for bucket in got]
    for bucket, size in zip(got, sizes, strict=True):
        advice = ""
        if size - lengths[bucket[-1]] <= cap:
            advice = " Its last parameter took it over: start a new bucket before that happens, not after."
        elif size <= cap * dtype.itemsize:
            advice = " Its number of elements is not: count bytes."
        demand(size <= cap or len(bucket) == 1, told + f"{bucket} is over the cap.{advice}")
    for size, following in zip(sizes, got[1:], strict=False):
        demand(
            size + lengths[following[0]] > cap,
            told + f"Parameter {following[0]} still fitted in the bucket before.",
        )


@exercise(
    {
        "the gradients are averaged": (2, "plain", 1, "values"),
        "one weight in two layers, three ranks, two steps": (3, "tied", 2, "values"),
        "one all_reduce for each bucket": (2, "plain", 3, "count"),
        "buckets leave during backward, and nobody waits": (2, "plain", 1, "overlap"),
    },
    forbidden=_DDP,
)
def overlapped_averager(trial: Trial, world_size: int, kind: str, steps: int, aspect: str) -> None:
    model = models.mlp(kind)
    data = [models.batches(world_size) for _ in range(steps)]
    backwards = list(model.parameters())[::-1]
    buckets = [backwards[:2], backwards[2:3], backwards[3:]] if kind == "plain" else [backwards[:3], backwards[3:]]

    def observe(answer: Any, rank: int) -> Any:
        averager = answer(buckets)
        seen, kept = [], []
        for xs in data:
            model.zero_grad()
            loss = models.loss(model, xs[rank])
            time.sleep(0.05 * rank)  # so that rank 0 cannot have the averages without waiting for them
            with span("backward"):
                loss.backward()
            averager.finish()
            seen.append(models.gradients(model))
            kept.append(memory.bytes_in(averager))
        return seen, kept

    got, kept = zip(*trial.run(observe, world_size), strict=True)
    sizes = sorted(call.bytes for call in trial.calls())
    demand(sizes, "Nothing was sent. Start a bucket's all_reduce once all its gradients are ready.")
    for step, xs in enumerate(data):
        own = models.mean_gradients(model, xs[:1])
        want = models.mean_gradients(model, xs)
        if not all(close(seen[step], want) for seen in got):
            waited = all(call.waited for call in trial.calls())
            demand(waited, "The gradients were read before they had arrived. Call wait() on each handle first.")
            stopped_sending = step > 0 and len(sizes) <= len(buckets)
            demand(not stopped_sending, "Nothing was sent in step 2: reset your counters in finish().")
        suspects = {_SUMMED: models.mean_gradients(model, xs, world_size), _ALONE + " Did you copy them back?": own}
        same_on_all([seen[step] for seen in got], want, f"Step {step + 1}'s gradients", suspects=suspects)
    demand(
        kept[0][-1] <= kept[0][0],
        f"The averager held {kept[0][0]:,} bytes after step 1, and {kept[0][-1]:,} after step {steps}. "
        "Old buckets pile up: clear in_flight in finish().",
    )
    if aspect == "count":
        bucket_sizes = sorted(sum(p.nbytes for p in bucket) for bucket in buckets)
        demand(
            sizes == sorted(bucket_sizes * steps),
            f"In {steps} steps you sent messages of {sizes} bytes, and the buckets hold {bucket_sizes}. "
            "Send each once, as one tensor.",
        )
    if aspect == "overlap":
        early = trial.calls(within="backward")
        end = next(s.end for s in trial.recording.spans if s.rank == 0 and s.name == "backward")
        demand(len(early) == len(sizes), "Some buckets left only in finish(). Send each from the hook, as it fills.")
        blocked = [call for call in early if call.waited is not None and call.waited < end]
        demand(not blocked, "backward() waited for an all_reduce. Pass async_op=True, and wait in finish().")


@exercise(
    {
        "equal numbers of tokens": ([6, 6],),
        "unequal numbers, three ranks": ([2, 11, 5],),
        "a rank with no tokens": ([7, 0],),
    },
    small=([1, 2],),
)
def token_weighted_loss(trial: Trial, counts: list[int]) -> None:
    world_size = len(counts)
    length = max(counts) + 1
    vocabulary = 2 + length // 3
    logits = [trial.randn(length, vocabulary).requires_grad_() for _ in counts]
    labels = [torch.where(torch.randperm(length) < n, torch.randint(vocabulary, (length,)), -100) for n in counts]

    def observe(answer: Any, rank: int) -> Any:
        loss = answer(logits[rank], labels[rank])
        demand(getattr(loss, "requires_grad", False), "Return a loss that backward() can be called on, on every rank.")
        loss.backward()
        return loss, logits[rank].grad

    got = trial.run(observe, world_size)
    is_counted_alone = not trial.recording.calls
    if 0 in counts and not got[-1][0].isfinite():
        advice = (
            "It divides by its own count, which is 0. Divide by the count of all the ranks: that needs a collective."
        )
        if not is_counted_alone:
            advice = (
                "A mean over no tokens is 0/0. Take the sum of the losses, and divide by the count of all the ranks."
            )
        raise Wrong(f"The loss is NaN on the rank with no tokens. {advice}")
    averaged = torch.cat([gradient for _, gradient in got]) / world_size  # as DDP would
    want = torch.cat(torch.autograd.grad(nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels)), logits))
    own = [sum(counts) / max(count, 1) / world_size for count in counts]
    by_own_count = want * torch.tensor(own, dtype=torch.float64).repeat_interleave(length)[:, None]
    suspects = {
        "DDP will divide by the world size once more: make up for that.": want / world_size,
        "Each rank divides by its own count, so a token weighs more on a rank with few.": by_own_count,
        "Each rank divides by its own count. Add up the counts of all the ranks with a collective.": (
            by_own_count * world_size
        ),
        "Padding (label -100) was counted among the tokens.": want * sum(counts) / (length * world_size),
    }
    same(averaged, want, "The gradient after DDP's averaging", suspects=suspects, tolerance=1e-6)


@exercise(
    {
        "it trains the model that one process would": (2, 1, 12, False),
        "every example in every epoch, on three ranks": (3, 1, 17, False),
        "every token weighs the same": (2, 1, 12, True),
        "on two nodes, each rank takes its own GPU, and one saves": (2, 2, 12, False),
    },
    is_script=True,
)
def ddp_script(trial: Trial, world_size: int, nodes: int, examples: int, uneven: bool) -> None:
    epochs = trial.random.randint(2, 3)
    batch = trial.random.choice([2, 3]) if world_size == 2 else 4
    with scripts.workspace() as folder:
        task = FineTune(folder, examples, uneven=uneven)
        out = "out" if nodes == 1 else "out-{rank}"  # each node has a disk of its own
        options = task.options | {"out": folder / out, "epochs": epochs, "batch": batch}
        ranks = scripts.launch(trial, folder, options, world_size=world_size, nodes=nodes)
        if nodes > 1:
            demand(
                not any(folder.glob("out-1/*")),
                "The first rank of the second node wrote to --out too. Save when RANK is 0, not LOCAL_RANK.",
            )
            _require_own_cards(pretend_gpus.cards_taken(trial, folder, options))
        saved = task.read_result(folder / out.format(rank=0), "--out")
    _require_epochs(task.examples_of(ranks), examples, epochs, batch)
    task.require_one_process(ranks, saved)


def _require_own_cards(cards: list[int | None] | None) -> None:
    if cards is None:
        return
    demand(None not in cards, "Told that there are GPUs, the script still leaves its model on the CPU.")
    demand(
        cards == [0, 1, 0, 1],
        f"On two nodes of two GPUs, ranks 0 to 3 would take the GPUs {cards}. A rank's own is its LOCAL_RANK.",
    )


def _require_epochs(steps: list[list[list[int]]], examples: int, epochs: int, batch: int) -> None:
    """Demand that each epoch took every example. `steps[step][rank]` lists the examples that a rank took in a step."""
    world_size = len(steps[0])
    demand(steps[0][0] != steps[0][1], "Ranks 0 and 1 took the same examples. Each needs a shard of its own.")
    largest = max(len(own) for step in steps for own in step)
    demand(largest == batch, f"With --batch {batch}, a rank took {largest} examples in a step.")
    per_epoch = math.ceil(examples / (world_size * batch))
    demand(
        len(steps) == epochs * per_epoch,
        f"{epochs} epochs of {examples} examples, {batch} at a time on {world_size} ranks, are {epochs * per_epoch} "
        f"steps. The script took {len(steps)}.",
    )
    orders = []
    for first in range(0, len(steps), per_epoch):
        orders.append([example for step in steps[first : first + per_epoch] for own in step for example in own])
        seen = len(set(orders[-1]))
        demand(seen == examples, f"Epoch {len(orders)} used {seen} of the {examples} examples.")
    is_reshuffled = all(a != b for a, b in itertools.pairwise(orders))
    demand(is_reshuffled, "Two epochs took the examples in the same order. Does the sampler know which epoch it is?")
