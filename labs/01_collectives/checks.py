"""The checks of this lab's exercises."""

from __future__ import annotations

import math
from typing import Any

import torch

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same, same_on_all
from labkit.checks.trial import Trial


def _keeps_the_type(got: list[Any], want: torch.Tensor) -> None:
    for result in got:
        demand(isinstance(result, torch.Tensor), "The values are right, but they must be returned as one tensor.")
        demand(result.dtype == want.dtype, f"x holds {want.dtype}, and the result {result.dtype}. Keep x's type.")


def _only_neighbours(trial: Trial, world_size: int) -> None:
    for call in trial.recording.calls:
        demand(call.point_to_point, f"Your answer calls {call.kind}. Build it from sends and receives alone.")
        right = (call.rank + 1) % world_size
        demand(
            call.kind != "send" or call.peer == right,
            f"Rank {call.rank} sent to rank {call.peer}. In the ring it sends only to its right, rank {right}.",
        )


@exercise(
    {
        "equal lengths": ([3000, 3000],),
        "unequal lengths, three ranks": ([2, 9, 4000],),
        "a rank with no values": ([6000, 0],),
    },
    small=([3, 1],),
)
def global_mean(trial: Trial, lengths: list[int]) -> None:
    shards = [trial.randn(length) + 3 * rank + 1 for rank, length in enumerate(lengths)]
    got = trial.run(lambda answer, rank: answer(shards[rank]), len(lengths))
    means = torch.stack([shard.mean() for shard in shards])
    total = torch.cat(shards).sum()
    suspects = {
        "That is this rank's own mean: nothing was combined.": means[0],
        "That is the mean of the ranks' means. A rank with more values must count for more.": means.mean(),
        "That is the sum of the ranks' means.": means.sum(),
        "That is the sum of all the values. Divide it by the number of values on all the ranks.": total,
        "You divided by the number of ranks. Divide by the number of values on all the ranks.": total / len(lengths),
        "You divided by this rank's number of values. The count must be added up over the ranks too.": total
        / lengths[0],
        "The count covers all the ranks, but the sum is only this rank's.": shards[0].sum() / sum(lengths),
        "That is the mean, divided again by the number of ranks. Divide only once, by the number of values.": (
            total / sum(lengths) / len(lengths)
        ),
    }
    is_nan = any(isinstance(mean, float | torch.Tensor) and torch.as_tensor(mean).isnan().any() for mean in got)
    demand(
        not (is_nan and 0 in lengths),
        "The result is NaN. A rank with no values has no mean, but it has a sum and a count.",
    )
    same_on_all(got, torch.cat(shards).mean(), "The mean", suspects=suspects, tolerance=1e-6)
    most_sent = max(trial.traffic(rank=rank) for rank in range(len(lengths)))
    demand(most_sent < max(*lengths, 100), "The mean is right, but the values were sent. Two numbers are enough.")


@exercise(
    {"equal lengths": ([3, 3],), "unequal lengths, three ranks": ([4, 1, 6],), "a rank with no values": ([0, 5],)},
    small=([2, 3],),
)
def gather_uneven(trial: Trial, lengths: list[int]) -> None:
    shards = [trial.randn(length) for length in lengths]
    if len(lengths) == 3:  # such as ids, which no float32 holds
        shards = [torch.randint(-(2**40), 2**40, (length,)) for length in lengths]
    shards[-1][-1] = 0  # a real zero, which must not be taken for padding
    got = trial.run(lambda answer, rank: answer(shards[rank]), len(lengths))
    want = torch.cat(shards)
    suspects = {
        "The padding is still there: cut each piece back to its own length. If you do that already, check that your buffers are separate tensors: `[t] * n` repeats one tensor.": torch.cat(
            [torch.nn.functional.pad(shard, (0, max(lengths) - len(shard))) for shard in shards]
        ),
        "A real value of 0 was dropped. Remove padding by length, not by value.": want[:-1],
    }
    demand(not isinstance(got[0], list), "You returned a list: join the pieces into one tensor.")
    same_on_all(got, want, "The joined values", suspects=suspects, tolerance=1e-6)
    _keeps_the_type(got, want)


@exercise({"two ranks": (2, (4,)), "three ranks": (3, (2, 3)), "a large message": (4, (200_000,))}, small=(3, (2,)))
def pass_right(trial: Trial, world_size: int, shape: tuple[int, ...]) -> None:
    xs = [trial.randn(*shape) for _ in range(world_size)]
    got = trial.run(lambda answer, rank: (answer(xs[rank]), xs[rank]), world_size)
    for rank, (received, kept) in enumerate(got):
        suspects = {
            "That came from the right. Send to rank + 1 and receive from rank - 1.": xs[(rank + 1) % world_size],
            "That is the rank's own tensor: return the buffer that you received into.": xs[rank],
        }
        same(received, xs[rank - 1], f"What rank {rank} returned", suspects=suspects)
        demand(close(kept, xs[rank]), "x was overwritten while it was being sent: receive into a new tensor.")
    _only_neighbours(trial, world_size)


def _run_keeping(trial: Trial, xs: list[torch.Tensor], *args: Any) -> list[Any]:
    """Run the answer on each rank's own tensor, and return the results. The answer must not change its input."""
    got = trial.run(lambda answer, rank: (answer(xs[rank], *args), xs[rank]), len(xs))
    for x, (_, kept) in zip(xs, got, strict=True):
        demand(close(kept, x), "x was changed. Its chunks are views of it, so add into a copy.")
    return [result for result, _ in got]


def _chunks_sent(trial: Trial, world_size: int, chunk_bytes: int, most: int) -> None:
    _only_neighbours(trial, world_size)
    sent = max(trial.traffic("send", rank=rank) for rank in range(world_size))
    demand(
        sent <= most * chunk_bytes,
        f"The values are right, but a rank sent {sent:,} bytes where {most * chunk_bytes:,} are enough. "
        f"Send one chunk at a time, {most} in all.",
    )


def _without_forwarding(xs: list[torch.Tensor], rank: int) -> dict[str, torch.Tensor]:
    """Return what the rank ends with, by the hint, if no rank sends on the sums that it has made."""
    world_size = len(xs)
    own, from_left = (xs[source].chunk(world_size) for source in (rank, rank - 1))
    same_chunk = (
        "Rank r added its left neighbour's chunk r - 1 to its own chunk r, and those are different parts of the tensor. "
        "A rank never sends the chunk that it must end with. See the formula above for the chunk to send in each step."
    )
    fresh_chunks = (
        "Only the left neighbour's values were added. From the second step on, send the chunk that you have just "
        "added to, and not your own original values."
    )
    suspects = {same_chunk: own[rank] + from_left[rank - 1]}
    return suspects | ({fresh_chunks: own[rank] + from_left[rank]} if world_size > 2 else {})


@exercise({"two ranks": (2, 6), "three ranks": (3, 4), "five ranks": (5, 7)}, small=(3, 1))
def ring_reduce_scatter(trial: Trial, world_size: int, chunk_length: int) -> None:
    xs = [trial.randn(world_size * chunk_length) for _ in range(world_size)]
    got = _run_keeping(trial, xs)
    sums = torch.stack(xs).sum(0).chunk(world_size)
    for rank in range(world_size):
        suspects: dict[str, Any] = {
            f"That is the finished chunk {other}, and rank r must end with chunk r.": sums[other]
            for other in range(world_size)
        }
        suspects |= _without_forwarding(xs, rank)
        untouched = "That is the rank's own chunk: nothing was added to it. Which chunk arrives in the last step?"
        suspects[untouched] = xs[rank].chunk(world_size)[rank]
        overwritten = xs[(rank + 1) % world_size].chunk(world_size)[rank]
        suspects["This chunk went round the ring, and nothing was added to it on the way."] = overwritten
        same(got[rank], sums[rank], f"Rank {rank}'s chunk", suspects=suspects)
    _chunks_sent(trial, world_size, sums[0].nbytes, world_size - 1)


@exercise(
    {
        "two ranks": (2, (8,)),
        "four ranks": (4, (24,)),
        "a matrix keeps its shape": (3, (6, 4)),
        "a length that the ranks do not divide": (3, (10,)),
        "fewer values than ranks": (4, (2,)),
    },
    small=(3, (3,)),
)
def ring_all_reduce(trial: Trial, world_size: int, shape: tuple[int, ...]) -> None:
    xs = [trial.randn(*shape) for _ in range(world_size)]
    if shape == (10,):  # Whole numbers, which padding of another type would turn into floats.
        xs = [(100 * x).long() for x in xs]
    got = _run_keeping(trial, xs)
    want = torch.stack(xs).sum(0)
    chunk = math.ceil(want.numel() / world_size)
    padded = torch.nn.functional.pad(want.flatten(), (0, chunk * world_size - want.numel()))
    for rank in range(world_size):
        suspects = {
            "Give the result the shape of x.": want.flatten(),
            "Cut the padding off again.": padded,
            "That is the mean; this exercise asks for the sum.": want / world_size,
        }
        is_tensor = isinstance(got[rank], torch.Tensor) and got[rank].shape == want.shape
        if is_tensor and close(got[rank].flatten().sort().values, want.flatten().sort().values):
            suspects["The sums are right, but in the wrong places: which chunk arrives at each step?"] = got[rank]
        same(got[rank], want, f"The sum on rank {rank}", suspects=suspects)
    _keeps_the_type(got, want)
    _chunks_sent(trial, world_size, (chunk + 1) * want.element_size(), 2 * (world_size - 1))


@exercise({"two ranks": (2,), "eight ranks": (8,), "a thousand ranks": (1000,)})
def ring_bytes_sent(trial: Trial, world_size: int) -> None:
    chunk = trial.random.randint(100, 9999)
    hops = len(range(1, world_size))  # from the rank where a chunk starts to the last of the others
    suspects = {"That is one half. Count the reduce-scatter and the all-gather.": chunk * hops}
    if world_size > 2:  # On two ranks, these two mistakes give the same number.
        suspects["Each half has N - 1 steps, not N."] = 2 * chunk * world_size
        suspects["Each step sends one chunk, which is 1/N of the tensor. Count one rank only."] = (
            2 * hops * chunk * world_size
        )
    same(
        trial.call(chunk * world_size, world_size),
        sum(chunk for _half in ("summing", "spreading") for _step in range(hops)),
        f"ring_bytes_sent({chunk * world_size}, {world_size})",
        suspects=suspects,
    )


@exercise(
    {
        "two nodes of two": (4, 2, (600,)),
        "two nodes of three, and a length that the ranks do not divide": (6, 3, (601,)),
        "four nodes of two, and a matrix": (8, 2, (23, 31)),
        "one node, and nodes of one rank": (3, None, (20, 30)),
    },
    small=(4, 2, (4,)),
)
def two_level_all_reduce(trial: Trial, world_size: int, node_size: int | None, shape: tuple[int, ...]) -> None:
    padding = max(1.03, 1 + world_size / math.prod(shape))
    for size in [node_size] if node_size else [world_size, 1]:
        xs = [trial.randn(*shape) for _ in range(world_size)]
        got = _run_keeping(trial, xs, size)
        want = torch.stack(xs).sum(0)
        suspects = {
            "Give the result the shape of x.": want.flatten(),
            "That is the sum of one node only.": torch.stack(xs[:size]).sum(0),
        }
        same_on_all(got, want, f"With nodes of {size}, the sum", suspects=suspects)
        _keeps_the_type(got, want)
        for rank in range(world_size):
            for call in trial.calls(rank=rank):
                demand(call.point_to_point, f"Your answer calls {call.kind}. Build it from sends and receives alone.")
            sends = trial.calls("send", rank=rank)
            total = sum(call.bytes for call in sends) / want.nbytes
            demand(
                total <= 2 * padding,
                f"The sum is right, but rank {rank} sent {total:.2f} times the tensor, and may send 2.",
            )
            away = sum(call.bytes for call in sends if (call.peer or 0) // size != rank // size) / want.nbytes
            demand(
                away <= 2 * padding / size,
                f"The sum is right, but rank {rank} sent {away:.2f} times the tensor to other nodes, "
                f"and may send {2 / size:.2f}.",
            )
