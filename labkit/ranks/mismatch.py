"""Compare the ranks' calls of one collective, and find the rank at fault when the calls differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from labkit.ranks import source
from labkit.ranks.faults import Fault
from labkit.ranks.ledger import Call


def _with_doubt(summary: str, tie: bool) -> str:
    return f"{summary} No majority says which is right, so look at both." if tie else summary


def compare(calls: list[Call], earlier: list[Call] | None) -> Fault | None:
    """Return the fault in one collective, or None if all the ranks agree.

    `calls` has each rank's call of this collective, in the order of the ranks. `earlier` has their calls of the
    collective before it, on the same process group.
    """
    number = f"collective number {calls[0].position + 1}"
    if pair := _odd_one(calls, lambda call: call.kind):
        odd, usual, tie = pair
        if tie and _went_past(usual, odd):
            odd, usual = usual, odd
        if _went_past(odd, usual):
            summary = f"rank {odd.rank} skipped {usual}, which rank {usual.rank} called, and went on to {odd}."
            return Fault(odd.rank, "skipped", summary, usual.stack)
        summary = (
            f"rank {odd.rank} called {odd} as its {number}, where rank {usual.rank} called {usual}. "
            "Every rank must call the same collectives in the same order."
        )
        return Fault(odd.rank, "order", _with_doubt(summary, tie), odd.stack)
    if pair := _odd_one(calls, lambda call: (call.tensors, call.options)):
        odd, usual, tie = pair
        if tie and _went_past(usual, odd):
            odd, usual, tie = usual, odd, False
        what = "shape and type" if odd.tensors != usual.tensors else "reduction and root"
        summary = (
            f"rank {odd.rank} called {odd} as its {number}, where rank {usual.rank} called {usual}. "
            f"Every rank must pass the same {what}, in the same order."
        )
        return Fault(odd.rank, "mismatch", _with_doubt(summary, tie), odd.stack)
    return _unequal_splits(calls) or (_swapped(earlier, calls) if earlier else None)


def compare_pair(send: Call, recv: Call) -> Fault | None:
    """Return a fault if a receive buffer does not match its message.

    A buffer that is too small aborts gloo. One that is too large keeps its old values at the end.
    """
    if send.bytes == recv.bytes and send.tensors.partition("[")[0] == recv.tensors.partition("[")[0]:
        return None
    summary = (
        f"rank {recv.rank} called {recv}, but rank {send.rank} sent {send.tensors}. "
        "A receive buffer must have the size and type of the message."
    )
    return Fault(recv.rank, "mismatch", summary, recv.stack)


def _odd_one(calls: list[Call], key: Callable[[Call], Hashable]) -> tuple[Call, Call, bool] | None:
    """Group the calls by `key`, and return None if they all fall into one group.

    Otherwise return a call of the smallest group, a call of the largest, and whether the two groups are equally large.
    In a tie, the group with the lowest rank counts as the largest.
    """
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    if len(groups) == 1:
        return None
    ordered = sorted(groups.values(), key=lambda group: (-len(group), group[0].rank))
    return ordered[-1][0], ordered[0][0], len(ordered[-1]) == len(ordered[0])


def _went_past(call: Call, missed: Call) -> bool:
    """Tell whether the rank that made `call` has skipped the `if` or the loop that holds `missed`."""
    for mine, theirs in zip(call.stack, missed.stack, strict=False):
        if mine != theirs:
            if (mine.file, mine.function) != (theirs.file, theirs.function):
                return False
            own = source.guards(mine)
            other = source.guards(theirs)
            if {line for line, _ in own - other} & {line for line, _ in other - own}:
                return False  # opposite branches of one `if`
            return own < other or (mine.line > theirs.line and not other < own)
    return False


def _unequal_splits(calls: list[Call]) -> Fault | None:
    members = calls[0].group[1]
    tables = {members.index(c.rank): c for c in calls if c.splits}
    for i, sender in tables.items():
        for j, receiver in tables.items():
            assert sender.splits and receiver.splits
            sent = sender.splits[0][j : j + 1]
            expected = receiver.splits[1][i : i + 1]
            if sent and expected and sent != expected:
                summary = (
                    f"rank {receiver.rank} expects {expected[0]} values from rank {sender.rank} in "
                    f"all_to_all, but rank {sender.rank} sends it {sent[0]}."
                )
                return Fault(receiver.rank, "mismatch", summary, receiver.stack)
    return None


def _swapped(earlier: list[Call], calls: list[Call]) -> Fault | None:
    """Find two collectives of the same shape that ranks ran in opposite orders. torch reports no error for that."""
    if all(call.stack[-1:] == calls[0].stack[-1:] for call in calls):
        return None

    def text(call: Call) -> str:
        return source.text_of(call.stack[-1]).partition("#")[0].strip() if call.stack else ""

    orders = {b.rank: (text(a), text(b)) for a, b in zip(earlier, calls, strict=True)}
    if pair := _odd_one(calls, lambda call: orders[call.rank]):
        odd, usual, tie = pair
        first, second = orders[odd.rank]
        if first and second and orders[usual.rank] == (second, first):
            summary = (
                f"rank {odd.rank} ran `{first}` and then `{second}`, and rank {usual.rank} ran them in the "
                "opposite order. Collectives pair up by order alone, so this mixes different tensors."
            )
            return Fault(odd.rank, "order", _with_doubt(summary, tie), odd.stack)
    return None
