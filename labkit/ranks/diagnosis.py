"""Compare the ranks' ledgers, and find the rank that is at fault."""

from __future__ import annotations

import os
import re
import signal
from collections import defaultdict

from labkit.ranks import mismatch, source
from labkit.ranks.faults import Fault
from labkit.ranks.ledger import Call, Channel, Group, Ledger

# gloo raises one of these in a rank when another rank has gone. It is an echo of that other rank's fault.
_ECHO = re.compile(r"closed by peer|reset by peer|Broken pipe|Read error|remote process exited", re.I)
ADVICE_ON_TIME = "If this is not an endless loop, and the work needs more time, raise the timeout."
_IN_TORCH = os.path.join("torch", "distributed", "")


class Diagnosis:
    def __init__(self, ledgers: list[Ledger]) -> None:
        self.ledgers = ledgers
        self.agreed: dict[Group | Channel, int] = defaultdict(int)  # calls already found to match

    def fault(self) -> Fault | None:
        """Return a fault that is certain by now, or None.

        Causes are looked for before their effects: a mismatch aborts a rank, and a rank's death breaks the other ranks'
        sockets.
        """
        return (
            self._mismatch() or self._raised(echo=False) or self._died() or self._skipped() or self._raised(echo=True)
        )

    def at_rest(self) -> bool:
        """Return whether every rank has stopped or is stuck, so that waiting longer would tell us nothing more."""
        if self._raised(echo=True) and not any(ledger.exit_code is not None for ledger in self.ledgers):
            return False
        return all(ledger.stopped or (ledger.waiting and self.missing(ledger.waiting)) for ledger in self.ledgers)

    def missing(self, call: Call) -> list[int]:
        """Return the ranks that have not yet made the call that this call waits for."""
        members = call.group[1]
        if not call.point_to_point:
            return [r for r in members if len(self.ledgers[r].collectives[call.group]) <= call.position]
        if call.peer is None or call.peer not in members:
            return []
        channels = self.ledgers[call.peer].channels
        if channels.get(("recv", call.group, None, call.tag)):
            return []  # it receives from any rank, so we cannot pair the messages
        other = ("recv" if call.kind == "send" else "send", call.group, call.rank, call.tag)
        return [call.peer] if len(channels.get(other, ())) <= call.position else []

    def deadlock(self) -> Fault | None:
        """Return a fault if some ranks wait only for each other, or for a rank that has returned."""
        stuck = {r.rank: r.waiting for r in self.ledgers if r.waiting and not r.stopped}

        def may_go_on(call: Call) -> bool:
            return not any(other in stuck or self.ledgers[other].returned for other in self.missing(call))

        # A rank is not stuck if the ranks that it waits for can still make their calls. Remove such ranks, repeatedly.
        while free := [rank for rank, call in stuck.items() if may_go_on(call)]:
            for rank in free:
                del stuck[rank]
        if not stuck:
            return None
        for call in stuck.values():
            for other in self.missing(call):
                if self.ledgers[other].returned:
                    summary = f"rank {other} returned without answering rank {call.rank}'s {call}."
                    return Fault(other, "skipped", summary, call.stack)
        wanted = [other for call in stuck.values() for other in self.missing(call)]
        most_wanted = max(stuck, key=lambda rank: (wanted.count(rank), -rank))
        call = stuck[most_wanted]
        summary = f"rank {call.rank} is in a deadlock: it waits in {call} for a rank that is waiting too."
        if all(call.kind == "send" for call in stuck.values()):
            summary += " Each is sending and none is receiving: a send ends only once its receive has begun."
        return Fault(call.rank, "deadlock", summary, call.stack)

    def overdue(self, seconds: float) -> Fault:
        """Return the fault for a job that ran out of time. It blames the rank that the others wait for."""
        running = [ledger for ledger in self.ledgers if not ledger.stopped]
        late = min(running, key=lambda r: (self._blocked_in(r) is not None, self._inside_torch(r), r.rank))
        returned = [ledger.rank for ledger in self.ledgers if ledger.returned]
        if returned and self._inside_torch(late):
            summary = f"rank {returned[0]} returned, and rank {late.rank} still waited for it after {seconds:g} s."
            return Fault(returned[0], "skipped", summary, late.stack)
        if late.waiting:
            summary = f"rank {late.rank} was still waiting in {late.waiting} after {seconds:g} s."
        else:
            summary = f"rank {late.rank} was still running after {seconds:g} s. {ADVICE_ON_TIME}"
        return Fault(late.rank, "timeout", summary, late.stack)

    def state(self, ledger: Ledger) -> str:
        """Describe what the rank was doing."""
        if ledger.returned:
            return "had returned"
        if ledger.raised and not _ECHO.search(ledger.raised.message):
            what, stack = f"raised {ledger.raised.type}", ledger.raised.stack
        elif ledger.exit_code is not None:
            what = _ending(ledger.exit_code)
            stack = ledger.stack
        elif call := ledger.waiting or self._blocked_in(ledger):
            what, stack = f"waiting in {call}", call.stack
            if absent := self.missing(call):
                what += f" for rank {', '.join(map(str, absent))}"
        elif ledger.raised:
            what = "lost its connection" + (f" in {ledger.calls[-1]}" if ledger.calls else "")
            stack = ledger.raised.stack
        else:
            what, stack = "running", ledger.stack
        frames = source.users_frames(stack)
        return what + (f"\n      {source.show(frames[-1])}" if frames else "")

    def _blocked_in(self, ledger: Ledger) -> Call | None:
        """Return the call that holds a rank up. DDP waits unseen in C++, so there it is the oldest unanswered call."""
        if ledger.waiting and self.missing(ledger.waiting):
            return ledger.waiting
        for group, calls in list(ledger.collectives.items()):
            position = min((len(self.ledgers[r].collectives[group]) for r in group[1]), default=len(calls))
            if position < len(calls):
                return calls[position]
        return None

    @staticmethod
    def _inside_torch(ledger: Ledger) -> bool:
        return bool(ledger.stack) and _IN_TORCH in ledger.stack[-1].file

    def _mismatch(self) -> Fault | None:
        return self._mismatched_collective() or self._no_such_peer() or self._mismatched_message()

    def _no_such_peer(self) -> Fault | None:
        """Find a send or a receive that names a rank which does not exist. gloo would wait for ever, or crash."""
        for ledger in self.ledgers:
            for (_, (_, members), peer, _), calls in ledger.channels.items():
                if members and peer is not None and peer not in members:
                    summary = (
                        f"rank {ledger.rank} called {calls[0]}, and there is no rank {peer}: "
                        f"the ranks are {', '.join(map(str, members))}."
                    )
                    return Fault(ledger.rank, "mismatch", summary, calls[0].stack)
        return None

    def _mismatched_collective(self) -> Fault | None:
        for group in {group: None for ledger in self.ledgers for group in ledger.collectives}:
            queues = [self.ledgers[rank].collectives[group] for rank in group[1]]
            while True:
                position = self.agreed[group]
                present = [queue for queue in queues if len(queue) > position]
                if len(present) < 2:
                    break
                earlier = [queue[position - 1] for queue in present] if position else None
                if fault := mismatch.compare([queue[position] for queue in present], earlier):
                    return fault
                if len(present) < len(queues):
                    break
                self.agreed[group] += 1
        return None

    def _mismatched_message(self) -> Fault | None:
        for ledger in self.ledgers:
            for (kind, group, peer, tag), receives in ledger.channels.items():
                if kind != "recv" or peer is None or peer not in group[1]:
                    continue
                if (kind, group, None, tag) in ledger.channels:
                    continue  # it also receives from any rank, so we cannot pair the messages
                channel = ("send", group, ledger.rank, tag)
                sends = self.ledgers[peer].channels.get(channel, [])
                key = (f"from {peer}", group, ledger.rank, tag)
                for position in range(self.agreed[key], min(len(sends), len(receives))):
                    if fault := mismatch.compare_pair(sends[position], receives[position]):
                        return fault
                    self.agreed[key] += 1
        return None

    def _raised(self, *, echo: bool) -> Fault | None:
        found = [(r.rank, r.raised) for r in self.ledgers if r.raised and bool(_ECHO.search(r.raised.message)) == echo]
        if not found:
            return None
        rank, raised = min(found, key=lambda pair: pair[1].time)
        # When several raise at the same line, name the lowest, so that the message is the same on each run.
        rank, raised = next(pair for pair in found if pair[1].stack == raised.stack)
        summary = f"rank {rank} raised {raised.type}" + (f": {raised.message}" if raised.message else "")
        return Fault(rank, "exception", summary, raised.stack, raised.type, raised.message, raised.errno)

    def _died(self) -> Fault | None:
        for ledger in self.ledgers:
            if ledger.exit_code is not None and not ledger.returned and not ledger.raised:
                summary = f"rank {ledger.rank} {_ending(ledger.exit_code)}."
                if ledger.exit_code == -signal.SIGKILL:
                    summary += " The system does that to a process when memory runs out."
                if ledger.calls and not ledger.stack:
                    summary += f" Its last call was {ledger.calls[-1]}."
                stack = ledger.stack or (ledger.calls[-1].stack if ledger.calls else [])
                return Fault(ledger.rank, "died", summary, stack, exit_code=ledger.exit_code)
        return None

    def _skipped(self) -> Fault | None:
        for done in (ledger for ledger in self.ledgers if ledger.returned):
            for other in self.ledgers:
                for group, calls in list(other.collectives.items()):
                    if done.rank in group[1] and len(made := done.collectives[group]) < len(calls):
                        call = _first_skipped(made, calls)
                        summary = (
                            f"rank {done.rank} skipped {call}, which rank {other.rank} called: it returned after "
                            f"{len(made)} of {len(calls)} collectives. Every rank must call each collective."
                        )
                        return Fault(done.rank, "skipped", summary, call.stack)
        return None


def _first_skipped(made: list[Call], expected: list[Call]) -> Call:
    """Return the first call on a line that the rank never reached, or else the call after the rank's last one."""
    reached = {tuple(call.stack) for call in made}
    unreached = [call for call in expected if tuple(call.stack) not in reached]
    if 0 < len(unreached) < len(expected):
        return unreached[0]
    return expected[len(made)]


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} before it returned"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"
