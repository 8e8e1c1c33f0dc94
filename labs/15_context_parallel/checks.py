"""The checks of this lab's exercises. Attention's tensors are [batch, heads, tokens, head_dim]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from labkit.checks.catalogue import exercise
from labkit.checks.compare import close, demand, same
from labkit.checks.trial import Trial
from labkit.ranks import memory
from labkit.ranks.recording import span

from ..common.checks import work

_LIBRARY = ("torch.distributed.tensor.experimental", "torch.nn.attention.flex_attention", "deepspeed")
Tensor = torch.Tensor
_STARTED_AT_ZERO = (
    "Your running LSE starts at 0. That stands for a sum of exp(0) = 1, as if there were one more key. "
    "An empty sum is 0, so start the LSE at -inf, or start with the result of the first block."
)


def _scores(q: Tensor, k: Tensor, is_seen: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).where(is_seen, -math.inf)


def _attention(q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return attention's output and its log-sum-exp.

    `is_seen` is the mask, [queries, keys], and is causal by default.
    """
    if is_seen is None:
        is_seen = _causal(q.shape[2])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = _scores(q, k, is_seen)
    return scores.softmax(dim=-1).nan_to_num() @ v, scores.logsumexp(dim=-1, keepdim=True)


def _causal(tokens: int) -> Tensor:
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def _gradients(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor) -> tuple[Tensor, ...]:
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(_attention(inputs[0], inputs[1], inputs[2])[0], inputs, d_out)


def _same_lse(got: Tensor, want: Tensor, what: str, suspects: dict[str, Tensor] | None = None) -> None:
    demand(
        got.isneginf().equal(want.isneginf()) or got.shape != want.shape,
        f"{what} must be -inf just where a query sees no key.",
    )

    def finite(lse: Tensor) -> Tensor:
        return lse.where(lse != -math.inf, -1.0)

    same(finite(got), finite(want), what, suspects={hint: finite(lse) for hint, lse in (suspects or {}).items()})


@exercise({"two blocks": ("plain",), "an LSE in the thousands": ("large",), "queries that see no key": ("masked",)})
def merge_blocks(trial: Trial, kind: str) -> None:
    q, k, v = trial.randn(3, 2, 3, 8, 4)
    if kind == "large":
        k, q = k + 40, q + torch.linspace(-60, 60, 8)[:, None]
    is_seen = torch.ones(8, 8, dtype=torch.bool)
    if kind == "masked":
        is_seen[0, :5], is_seen[1, 5:], is_seen[2] = False, False, False
    out_a, lse_a = _attention(q, k[:, :, :5], v[:, :, :5], is_seen[:, :5])
    out_b, lse_b = _attention(q, k[:, :, 5:], v[:, :, 5:], is_seen[:, 5:])
    arguments = [out_a, lse_a, out_b, lse_b]

    (out, lse), after = trial.run(lambda answer, rank: (answer(*arguments), arguments))[0]
    demand(all(map(torch.equal, after, arguments)), "An argument has been changed in place.")
    if kind == "large":
        demand(
            out.isfinite().all() and lse.isfinite().all(),
            "An exponential has overflowed, or has become 0. Take only those of differences between LSEs.",
        )
    demand(not (out.isnan().any() or lse.isnan().any()), "There is a NaN. What is -inf minus -inf?")
    want_out, want_lse = _attention(q, k, v, is_seen)
    suspects = {
        "It is the sums that add up, and not their logarithms.": lse_a + lse_b,
        "That is only the larger of the two.": lse_a.maximum(lse_b),
    }
    _same_lse(lse, want_lse, "The LSE", suspects)
    share = (lse_a - want_lse).exp().nan_to_num()
    suspects = {
        "Weigh each block by its share of the total sum.": (out_a + out_b) / 2,
        "Each block's output was divided by its own sum, so they cannot just be added.": out_a + out_b,
        "The two shares are swapped.": (1 - share) * out_a + share * out_b,
    }
    same(out, want_out, "The output", suspects=suspects)


@exercise(
    {
        "four blocks": (16, 4),
        "a length that the block does not divide": (19, 5),
        "what it holds and computes": (512, 32),
    },
    forbidden=_LIBRARY,
)
def blockwise_attention(trial: Trial, tokens: int, block: int) -> None:
    q, k, v = trial.randn(3, 2, 2, tokens, 2)

    def observe(answer: Any, rank: int) -> Any:
        with _Scores() as scores:
            out, cost = work.measured(lambda: answer(q, k, v, block), q, k, v)
        return out, cost | {"largest": scores.largest}

    out, cost = trial.run(observe)[0]
    demand(isinstance(out, Tensor), "Return only the output.")
    blocks = torch.arange(tokens) // block
    within = torch.arange(tokens) % block
    want, lse = _attention(q, k, v)
    only_own_block, _ = _attention(q, k, v, _causal(tokens) & (blocks == blocks[:, None]))
    by_place_in_block, _ = _attention(q, k, v, (within <= within[:, None]) & (blocks <= blocks[:, None]))
    suspects = {
        "Each block has attended only to itself.": only_own_block,
        "Positions count from the start of the sequence, and not of the block.": by_place_in_block,
        _STARTED_AT_ZERO: want * lse.sigmoid(),
    }
    same(out, want, "The output", suspects=suspects)
    if tokens < 100:
        return
    demand(
        cost["largest"] <= block**2,
        f"It made {cost['largest']:,} scores of a head at once, and a block has {block**2:,}. Cut both the queries and the keys.",
    )
    one_block = 4 * block * block * 8
    demand(
        cost["peak"] < 12 * one_block + 4 * q.nbytes,
        f"It held as much as {cost['peak'] / one_block:.0f} blocks of scores at once. Merge each block as it comes.",
    )
    share = cost["operations"] / (4 * q.numel() * tokens)
    needed = (1 + block / tokens) / 2
    demand(
        share < needed + 0.01,
        f"It computed {share:.0%} of all the scores, and {needed:.0%} are needed. Skip the blocks that lie wholly in the future.",
    )


class _Scores(torch.overrides.TorchFunctionMode):
    """Finds the largest matrix of scores, which is a float tensor whose last two sizes both exceed the head's size."""

    largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_kernel = "scaled_dot_product" in getattr(func, "__name__", "")
        demand(not is_kernel, "That is PyTorch's own kernel: build it yourself.")
        result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, Tensor)
            and result.is_floating_point()
            and result.dim() >= 2
            and min(result.shape[-2:]) > 4
        ):
            self.largest = max(self.largest, result.shape[-2:].numel())
        return result


# The ring

_RINGS = {
    "two ranks": (2, "in order"),
    "three ranks, with scattered positions": (3, "scattered"),
    "what it holds and sends": (12, "cost"),
}


def _ring_problem(trial: Trial, world_size: int, kind: str) -> tuple[Tensor, list[Tensor]]:
    """Return q, k, v and the output's gradient as one stack, and each rank's positions.

    In the case that measures cost, the heads are wide, so that the keys take more memory than the scores.
    """
    tokens = (4 if kind == "cost" else 24) * world_size
    order = torch.arange(tokens) if kind == "in order" else torch.randperm(tokens)
    return trial.randn(4, 2, 2, tokens, 256 if kind == "cost" else 6), list(order.chunk(world_size))


def _require_ring(trial: Trial, phase: str, allowed_bytes: int, hint: str) -> None:
    world_size = 1 + max(call.rank for call in trial.recording.calls)
    for call in trial.recording.within(phase).calls:
        is_to_neighbour = call.peer is not None and (call.peer - call.rank) % world_size in (1, world_size - 1)
        demand(
            is_to_neighbour,
            f"In {phase}, rank {call.rank} called {call}. In a ring, a rank talks only to its neighbours.",
        )
    demand(
        trial.traffic("send", within=phase) <= allowed_bytes, f"The values are right, but {phase} sent too much. {hint}"
    )


def _require_few_blocks(peak: int, block: Tensor, phase: str) -> None:
    blocks = peak / block.nbytes
    demand(
        blocks < (15 if phase == "forward" else 22),
        f"In {phase}, a rank held {blocks:.0f} tensors of k's size at once. Let go of each block, and merge each result, as you go.",
    )


def _misplaced(positions: Sequence[Tensor], rank: int, direction: int) -> Tensor:
    """Return the positions that this rank would assume, if it thought that a block came from rank + direction * hops."""
    world_size = len(positions)
    believed = torch.empty(world_size * len(positions[0]), dtype=torch.long)
    for hop in range(world_size):
        believed[positions[(rank - hop) % world_size]] = positions[(rank + direction * hop) % world_size]
    return believed


_SAME_BLOCK_AGAIN = "Each rank sends its own block at every hop. It must pass on the block that it has just received."


def _with_own_block_sent_each_time(q: Tensor, k: Tensor, v: Tensor, positions: Sequence[Tensor], rank: int) -> Tensor:
    """Return this rank's output, if every hop brought the block of the rank before it."""
    world_size, own = len(positions), positions[rank]
    arrived = torch.cat([own, *[positions[rank - 1]] * (world_size - 1)])
    believed = torch.cat([positions[rank - hop] for hop in range(world_size)])
    return _attention(q[:, :, own], k[:, :, arrived], v[:, :, arrived], believed <= own[:, None])[0]


@exercise(_RINGS, forbidden=_LIBRARY)
def ring_forward(trial: Trial, world_size: int, kind: str) -> None:
    (q, k, v, _), positions = _ring_problem(trial, world_size, kind)

    def observe(answer: Any, rank: int) -> Any:
        own = [x[:, :, positions[rank]] for x in (q, k, v)]
        with span("forward"), memory.Tracker() as tracker:
            out, lse = answer(*own, positions)
        is_unchanged = all(x.equal(whole[:, :, positions[rank]]) for x, whole in zip(own, (q, k, v), strict=True))
        return out, lse, tracker.peak, is_unchanged

    got, (want_out, want_lse) = trial.run(observe, world_size), _attention(q, k, v)
    for rank, (out, lse, _, is_unchanged) in enumerate(got):
        own = positions[rank]
        hints = {
            "After h hops, a block has come from rank - h. Use that rank's positions.": 1,
            "A block's keys keep the positions of their own rank.": 0,
        }
        suspects = {
            hint: _attention(q[:, :, own], k, v, _misplaced(positions, rank, way) <= own[:, None])[0]
            for hint, way in hints.items()
        }
        suspects[_STARTED_AT_ZERO] = (want_out * want_lse.sigmoid())[:, :, own]
        suspects[_SAME_BLOCK_AGAIN] = _with_own_block_sent_each_time(q, k, v, positions, rank)
        same(out, want_out[:, :, own], f"The output on rank {rank}", suspects=suspects)
        _same_lse(lse, want_lse[:, :, own], f"The LSE on rank {rank}")
        demand(is_unchanged, "q, k or v has been changed in place.")
    block = q[:, :, positions[0]]
    _require_ring(
        trial,
        "forward",
        2 * (world_size - 1) * block.nbytes,
        "Only keys and values travel, and they have met every rank after n - 1 hops.",
    )
    if kind == "cost":
        _require_few_blocks(got[0][2], block, "forward")


@exercise({"two ranks": (2,), "five ranks": (5,)})
def zigzag(trial: Trial, ranks: int) -> None:
    tokens = 2 * ranks * trial.random.randint(3, 6)
    got = trial.call(tokens, ranks)
    is_sound = (
        isinstance(got, list)
        and len(got) == ranks
        and all(isinstance(own, Tensor) and not own.is_floating_point() for own in got)
    )
    demand(is_sound, f"Return a list of {ranks} tensors of integers.")
    demand(
        torch.cat(got).sort().values.equal(torch.arange(tokens)),
        f"Each of the {tokens} positions must be on exactly one rank.",
    )
    demand(
        len({len(own) for own in got}) == 1,
        f"The ranks have {[len(own) for own in got]} tokens, and must have equally many.",
    )
    pairs = [int((own + 1).sum()) for own in got]
    demand(
        len(set(pairs)) == 1,
        f"The ranks have {pairs} pairs to score. Give the earliest piece and the latest to one rank.",
    )
    runs = max(int((own.diff() != 1).sum()) + 1 for own in got)
    demand(runs <= 2, f"A rank has {runs} runs of consecutive, rising positions, and may have two.")


_DIVIDE_TOO = "Divide dQ and dK by the root of head_dim too, as the scores were."


@exercise({"a block that is the whole row": (6, 1), "the terms of three blocks": (12, 3)})
def block_gradients(trial: Trial, tokens: int, blocks: int) -> None:
    q, k, v, d_out = trial.randn(4, 2, 3, tokens, 5 if blocks > 1 else 3)
    if blocks > 1:
        q[..., 0], k[..., 0] = 60, 60  # which adds 1,600 to every score
    out, lse = _attention(q, k, v)
    rows = torch.arange(tokens)
    columns = rows.chunk(blocks)

    def observe(answer: Any, rank: int) -> Any:
        """Call the answer with the queries and the keys in reverse order."""
        q_back, out_back, lse_back, d_back = (x.flip(2) for x in (q, out, lse, d_out))
        terms = []
        for block in (c.flip(0) for c in columns):
            three = answer(q_back, k[:, :, block], v[:, :, block], rows.flip(0), block, out_back, lse_back, d_back)
            shapes = [list(x.shape) for x in (q, k[:, :, block], v[:, :, block])]
            demand(
                [list(term.shape) for term in three] == shapes,
                f"Return the gradients of q, k and v, in that order. Here their shapes must be {shapes}.",
            )
            terms.append([term.flip(2) for term in three])
        return terms

    terms = trial.run(observe)[0]
    got = (
        torch.stack([term[0] for term in terms]).sum(0),
        *(torch.cat([term[i] for term in terms], dim=2) for i in (1, 2)),
    )
    dq, dk, dv = _gradients(q, k, v, d_out)

    scale = math.sqrt(q.shape[-1])
    scores = _scores(q, k, _causal(tokens))
    own_softmax = torch.cat([scores[..., c].softmax(dim=-1).nan_to_num() for c in columns], dim=-1)
    demand(
        got[2].isfinite().all(),
        "The gradient of v is not finite. Subtract the whole row's LSE from the scores before the exponential.",
    )
    same(
        got[2],
        dv,
        "The gradient of v",
        suspects={"The weights need the LSE of the whole row, and not the block's own.": own_softmax.mT @ d_out},
    )
    weights = scores.softmax(dim=-1)
    without_d = weights * (d_out @ v.mT) / scale
    blocks_own_d = [weights[..., c] * without_d[..., c].sum(dim=-1, keepdim=True) for c in columns]
    with_own_d = without_d - torch.cat(blocks_own_d, dim=-1)
    same(
        got[0],
        dq,
        "The gradient of q",
        suspects={
            _DIVIDE_TOO: dq * scale,
            "D is missing from dS.": without_d @ k,
            "D is a sum over all the keys, and not over this block's. Compute it from out and d_out.": with_own_d @ k,
        },
    )
    same(got[1], dk, "The gradient of k", suspects={_DIVIDE_TOO: dk * scale})


@exercise(_RINGS, forbidden=_LIBRARY)
def ring_attention(trial: Trial, world_size: int, kind: str) -> None:
    (q, k, v, d_out), positions = _ring_problem(trial, world_size, kind)

    def observe(answer: Any, rank: int) -> Any:
        own = [x[:, :, positions[rank]].requires_grad_() for x in (q, k, v)]
        gradient = d_out[:, :, positions[rank]]
        with memory.Tracker() as tracker:
            with span("forward"):
                out = answer.apply(*own, positions)
            demand(isinstance(out, Tensor), "Return only the output.")
            seen: dict[str, Any] = {"out": out, "forward": tracker.peak, "saved": tracker.reset_peak()}
            if kind == "in order":  # In a model, other layers run between a layer's forward and its backward.
                answer.apply(*(2 * x for x in own), positions[::-1])
            with span("backward"):
                out.backward(gradient)
        return seen | {"backward": tracker.peak, "gradients": [x.grad for x in own]}

    got, wanted = trial.run(observe, world_size), _gradients(q, k, v, d_out)
    for rank, seen in enumerate(got):
        same(seen["out"], _attention(q, k, v)[0][:, :, positions[rank]], f"The output on rank {rank}")
        of_own_queries = _gradients(q, k, v, d_out * torch.isin(torch.arange(q.shape[2]), positions[rank])[:, None])
        for name, gradient, want, local in zip("qkv", seen["gradients"], wanted, of_own_queries, strict=True):
            suspects = {
                "That gradient belongs to the next rank's keys. One more hop sends it to their owner.": want[
                    :, :, positions[(rank + 1) % world_size]
                ],
                "That has only this rank's queries in it. Every rank adds a term.": local[:, :, positions[rank]],
                "That adds up the terms of different keys. A key's gradient must travel with it.": sum(
                    local[:, :, own] for own in positions
                ),
            }
            same(gradient, want[:, :, positions[rank]], f"The gradient of {name} on rank {rank}", suspects=suspects)
    block = q[:, :, positions[0]]
    _require_ring(
        trial,
        "forward",
        2 * (world_size - 1) * block.nbytes,
        "Only keys and values travel, and they have met every rank after n - 1 hops.",
    )
    _require_ring(
        trial, "backward", 4 * world_size * block.nbytes, "Send only the keys, the values and their gradients."
    )
    if kind == "scattered":  # where scores outweigh keys
        demand(
            got[0]["saved"] < 8 * block.nbytes, "It keeps scores until backward. Make them again there, from the LSE."
        )
    if kind == "cost":
        demand(
            got[0]["saved"] < 6 * block.nbytes,
            "It keeps other ranks' keys until backward. Send them round again instead.",
        )
        for phase in ("forward", "backward"):
            _require_few_blocks(got[0][phase], block, phase)


# Ulysses


@exercise(
    {"two ranks": (2, 4, 4), "grouped queries, on three ranks": (3, 12, 6), "fewer key heads than ranks": (4, 8, 2)},
    forbidden=_LIBRARY,
)
def ulysses_attention(trial: Trial, world_size: int, heads: int, kv_heads: int) -> None:
    (q, d_out), (k, v) = trial.randn(2, 2, heads, 5 * world_size, 3), trial.randn(2, 2, kv_heads, 5 * world_size, 3)

    def own(x: Tensor, rank: int) -> Tensor:
        return x.chunk(world_size, dim=2)[rank]

    def observe(answer: Any, rank: int) -> Any:
        inputs = [own(x, rank).detach().requires_grad_() for x in (q, k, v)]  # not contiguous, as in a model
        with span("forward"):
            out = answer(*inputs)
        demand(
            out.shape == inputs[0].shape,
            f"The output is {list(out.shape)}, and should be {list(inputs[0].shape)}: a second all-to-all must restore the first layout.",
        )
        demand(out.requires_grad, "No gradient can flow back. Send with AllToAll.apply.")
        out.backward(own(d_out, rank))
        return out, [x.grad for x in inputs]

    got, want, gradients = trial.run(observe, world_size), _attention(q, k, v)[0], _gradients(q, k, v, d_out)
    copies = max(1, world_size // kv_heads)
    tiled = _attention(q, k.repeat(1, copies, 1, 1), v.repeat(1, copies, 1, 1))[0]
    for rank, (out, _) in enumerate(got):
        suspects = {
            "Each rank has attended only to its own tokens.": _attention(own(q, rank), own(k, rank), own(v, rank))[0],
            "It must be causal.": own(F.scaled_dot_product_attention(q, k, v, enable_gqa=True), rank),
            "Neighbouring query heads share a key head, so its copies must be neighbours too.": own(tiled, rank),
        }
        same(out, own(want, rank), f"The output on rank {rank}", suspects=suspects)
    for rank, (_, own_gradients) in enumerate(got):
        same(own_gradients, [own(x, rank) for x in gradients], f"The gradients of q, k and v on rank {rank}")
    kinds = {call.kind for call in trial.calls(within="forward")}
    demand(kinds == {"all_to_all"}, f"Ulysses needs only all-to-alls, and it called {', '.join(sorted(kinds))}.")
    demand(
        trial.traffic(within="forward") <= 2 * (q.nbytes + copies * k.nbytes) / world_size,
        "The values are right, but it sent too much. Copy a key head only for each rank that needs it.",
    )


@exercise({"two ranks": (2, 12), "a length that the ranks do not divide": (4, 13), "a rank with only padding": (4, 5)})
def cut_batch(trial: Trial, ranks: int, tokens: int) -> None:
    ids = torch.randint(1, 500, (2, tokens))
    labels = ids.where(torch.arange(tokens) >= torch.tensor([[0], [3]]), -100)  # the first row has no prompt
    handed = [ids.clone(), labels.clone()]
    parts, after = trial.run(lambda answer, _: ([answer(*handed, rank, ranks) for rank in range(ranks)], handed))[0]
    demand(after[0].equal(ids) and after[1].equal(labels), "The ids or the labels have been changed in place.")
    share = math.ceil(tokens / ranks)
    for rank, part in enumerate(parts):
        demand(len(part) == 3, "Return the ids, the positions and the targets.")
        shapes = [list(tensor.shape) for tensor in part]
        demand(
            shapes == [[2, share]] * 3,
            f"With {tokens} tokens on {ranks} ranks, rank {rank} has the shapes {shapes}. All should be {[2, share]}.",
        )
        demand(all(tensor.dtype == torch.long for tensor in part), "All three must be tensors of torch.long.")
    got_ids, positions, targets = (torch.cat(pieces, dim=1) for pieces in zip(*parts, strict=True))
    demand(
        got_ids[:, :tokens].equal(ids), "Put together, the ranks' ids are not the rows, with any padding at the end."
    )
    demand(got_ids.ge(0).all(), "The padding must be an id that the embedding can look up.")
    counted = torch.arange(share * ranks).expand(2, -1)
    same(
        positions,
        counted,
        "The positions",
        suspects={"Each rank counts from 0. Count through the whole row.": counted % share},
    )

    padded = F.pad(labels, (0, share * ranks + 1 - tokens), value=-100)
    want = padded[:, 1:]
    demand(
        close(targets[:, tokens - 1 :], want[:, tokens - 1 :]) or close(targets, padded[:, :-1]),
        "The last token and the padding have no target.",
    )
    shifted_after_cut = want.where(counted % share < share - 1, -100)
    from_ids = F.pad(ids[:, 1:], (0, share * ranks + 1 - tokens), value=-100)
    suspects = {
        "Each token's target is the next token's label.": padded[:, :-1],
        "The last token of each piece has lost its target. Shift before you cut.": shifted_after_cut,
        "Take the targets from the labels, where a prompt is -100.": from_ids,
    }
    same(targets, want, "The targets", suspects=suspects)


@exercise({"the ring": ("ring",), "Ulysses": ("ulysses",), "the limits of Ulysses": ("limits",)})
def context_bytes(trial: Trial, kind: str) -> None:
    method = "ring" if kind == "ring" else "ulysses"
    heads, kv_heads = {"ring": (64, 8), "ulysses": (32, 16), "limits": (48, 4)}[kind]
    head_dim = {"ring": 128, "ulysses": 96, "limits": 64}[kind]
    tokens = 96 * 1024 * trial.random.randint(1, 4)
    sizes = {"ring": [2, 8, 32], "ulysses": [2, 4], "limits": [8, 16, 32]}[kind]
    got = trial.run(lambda answer, rank: [answer(method, tokens, n, heads, kv_heads, head_dim) for n in sizes])[0]
    for ranks, sent in zip(sizes, got, strict=True):
        what = f'context_bytes("{method}", {tokens}, {ranks}, {heads}, {kv_heads}, {head_dim})'
        head = 2 * head_dim * tokens / ranks  # the bytes of one head of a rank's tokens
        want: float | None
        if method == "ring":
            want = (ranks - 1) * 2 * kv_heads * head
            suspects = {
                "A block makes n - 1 hops.": ranks * 2 * kv_heads * head,
                "Only the key and value heads travel.": want * heads / kv_heads,
            }
        elif heads % ranks:
            want, suspects = None, {}
        else:
            leaving, keys = (ranks - 1) / ranks * head, 2 * max(kv_heads, ranks)
            want = leaving * (2 * heads + keys)
            suspects = {
                "One piece in n stays on its own rank, and is not sent.": head * (2 * heads + keys),
                "The output needs an all-to-all too.": leaving * (heads + keys),
                "Every rank needs a key head, so some are sent more than once.": leaving * (2 * heads + 2 * kv_heads),
            }
        same(sent, want, what, suspects=suspects)
