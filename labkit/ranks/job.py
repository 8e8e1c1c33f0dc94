"""Run one function on a set of ranks, and watch them until they all return or one is at fault."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from labkit.machine import usable_cores
from labkit.ranks import fork_server, pickling, source
from labkit.ranks.diagnosis import Diagnosis
from labkit.ranks.faults import Fault, RankError, ServerStopped, Stopped
from labkit.ranks.ledger import Ledger
from labkit.ranks.recording import open_recordings
from labkit.ranks.timing import FairClock

TICK = 0.02  # seconds between two looks at the ranks
SETTLE = 1.0  # seconds that the other ranks get, after a fault, to reach the call that they will wait in
STILL = 0.3  # seconds without an event, after which the ledgers are taken to show the same moment
OUTPUT_LIMIT = 1_000_000  # characters for each stream of each rank; a browser tab does not survive much more
PATIENCE = 0.5  # seconds that an unfinished line of output waits for its end
_CHATTER = re.compile(r"\[Gloo\] Rank \d+ is connected to .*|USDT:.*\] profiler_(start|stop)")


def _printer(stream: str) -> Callable[[str], None]:
    def write(text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    return write


class _Relay:
    """Passes on one stream of a rank's output as it comes, with the rank's number in front of each line."""

    def __init__(self, rank: int, write: Callable[[str], None]) -> None:
        self.rank = rank
        self.write = write
        self.fd, self.ranks_end = os.pipe()
        os.set_blocking(self.fd, False)
        self.open = True
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.partial = ""
        self.since = 0.0
        self.shown = 0

    def pump(self, *, last: bool = False) -> None:
        try:
            data = os.read(self.fd, 1 << 20)
            self.open = bool(data)
        except BlockingIOError:
            data = b""
        if self.shown > OUTPUT_LIMIT:
            return
        *lines, rest = re.split(r"\r\n|[\r\n]", self.partial + self.decoder.decode(data))
        if lines or not self.partial:
            self.since = time.monotonic()
        self.partial = rest
        if rest and (last or len(rest) > OUTPUT_LIMIT or time.monotonic() - self.since > PATIENCE):
            lines.append(rest)
            self.partial = ""
        text = "".join(f"[rank {self.rank}] {line}\n" for line in lines if not _CHATTER.fullmatch(line))
        room = OUTPUT_LIMIT - self.shown
        self.shown += len(text)
        if self.shown > OUTPUT_LIMIT:
            text = f"{text[:room]}\n[rank {self.rank}] (output past {OUTPUT_LIMIT:,} characters is dropped)\n"
        if text:
            self.write(text)


class _Rank:
    """The caller's side of one rank: its socket, its output pipes and its ledger."""

    def __init__(self, folder: Path, rank: int, capture: Callable[[str], None] | None) -> None:
        self.ledger = Ledger(rank)
        self.pid: int | None = None
        self.connected = True
        self.events = (folder / f"{rank}.ledger").open("w+b", buffering=0)
        self.unread = b""
        self.relays = [_Relay(rank, capture or _printer(name)) for name in ("stdout", "stderr")]
        self.line, self.ranks_end = socket.socketpair()

    def start(self, server: fork_server.ForkServer, folder: Path) -> None:
        fds = [self.ranks_end.detach(), *(relay.ranks_end for relay in self.relays)]
        try:
            server.request(folder, self.ledger.rank, fds)
        finally:
            for fd in fds:
                os.close(fd)

    def hear(self) -> None:
        """Read what the fork server says about this rank: its process id, and later its exit code."""
        try:
            words = self.line.recv(4096).split()
        except ConnectionError:
            words = []
        self.connected = bool(words)
        for word, number in zip(words[::2], words[1::2], strict=False):
            if word == b"pid":
                self.pid = int(number)
            elif word == b"exit":
                self.ledger.exit_code = int(number)

    def read(self) -> bool:
        """Add the rank's new events to its ledger, and return whether there were any."""
        *lines, self.unread = (self.unread + self.events.read()).split(b"\n")
        for line in lines:
            self.ledger.apply(json.loads(line))
        return bool(lines)

    def close(self) -> None:
        """Wait until the server says that the process has ended, and then close the rank's files."""
        self.line.settimeout(10)
        with contextlib.suppress(OSError):
            while self.pid and self.connected and self.ledger.exit_code is None:
                self.hear()
        self.line.close()
        self.events.close()
        for relay in self.relays:
            relay.pump(last=True)
            os.close(relay.fd)


def run(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    world_size: int,
    timeout: float,
    backend: str = "gloo",
    fair_clock: bool = False,
    raw: bool = False,
    capture: Callable[[str], None] | None = None,
    preload: Sequence[str] = (),
    join: bool = True,
) -> list[bytes]:
    """Call `function(rank, world_size, *args)` on each rank, and return each rank's pickled result.

    With `raw`, the function returns bytes, which are passed on as they are. With `join=False`, the ranks get no process
    group. They then have no threads, so they may fork.
    """
    work, modules = pickling.pack((function, args), "The function, or a value that it uses,")
    server = fork_server.get(backend)
    folder = Path(tempfile.mkdtemp(dir=server.root))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    spec = {
        "world_size": world_size,
        "backend": backend,
        "raw": raw,
        "join": join,
        "timed": bool(open_recordings.get()),
        # An import might start CUDA, which cannot fork.
        "preload": [*modules, *preload] if backend == "gloo" else [],
        "threads": max(1, int(asked) if asked.isdigit() else usable_cores() // world_size),
        "cwd": os.getcwd(),
        "path": [str(entry) for entry in sys.path],
        "env": os.environ | fork_server.hidden_cards(backend),
    }
    ranks: list[_Rank] = []
    try:
        (folder / "spec.json").write_text(json.dumps(spec))
        (folder / "work.pickle").write_bytes(work)
        for number in range(world_size):
            ranks.append(_Rank(folder, number, capture))
            ranks[-1].start(server, folder)
        watch = _Watch(server, folder, ranks, timeout, fair_clock)
        try:
            watch.until_done()
        except KeyboardInterrupt:
            raise watch.stopped() from None
        return [(folder / f"{number}.result").read_bytes() for number in range(world_size)]
    finally:
        for rank in ranks:
            with contextlib.suppress(OSError):
                rank.line.shutdown(socket.SHUT_WR)  # the server kills a rank whose line closes
        for rank in ranks:
            rank.close()
            for recording in open_recordings.get():
                recording.add(rank.ledger)
        shutil.rmtree(folder, ignore_errors=True)


class _Watch:
    def __init__(
        self, server: fork_server.ForkServer, folder: Path, ranks: list[_Rank], timeout: float, fair: bool
    ) -> None:
        self.server = server
        self.folder = folder
        self.ranks = ranks
        self.timeout = timeout
        self.fair = fair
        self.ledgers = [rank.ledger for rank in ranks]
        self.diagnosis = Diagnosis(self.ledgers)
        self.last_event = time.monotonic()

    def until_done(self) -> None:
        while not all(rank.pid for rank in self.ranks):  # The server's imports do not count towards the timeout.
            self.poll()
        pids = [rank.pid for rank in self.ranks if rank.pid]
        started = time.monotonic()
        clock = FairClock()
        while True:
            if self.diagnosis.fault():
                self.settle()
                self.dump_stacks()
                raise self.error(self.diagnosis.fault())
            if all(ledger.returned for ledger in self.ledgers):
                return
            if time.monotonic() - self.last_event > STILL and (fault := self.diagnosis.deadlock()):
                self.dump_stacks()
                raise self.error(fault)
            elapsed = clock.tick(pids) if self.fair else time.monotonic() - started
            if elapsed > self.timeout:
                self.dump_stacks()
                raise self.error(self.diagnosis.overdue(self.timeout))
            self.poll()

    def poll(self) -> None:
        with selectors.PollSelector() as selector:
            for rank in self.ranks:
                if rank.connected:
                    selector.register(rank.line, selectors.EVENT_READ, rank)
                for relay in rank.relays:
                    if relay.open:
                        selector.register(relay.fd, selectors.EVENT_READ)
            for key, _ in selector.select(TICK):
                if key.data:
                    key.data.hear()
        for rank in self.ranks:
            for relay in rank.relays:
                relay.pump()
            if rank.read():
                self.last_event = time.monotonic()
        if self.server.process.poll() is not None:
            words = self.server.last_words() or "it was killed"
            raise ServerStopped(f"The process that starts ranks has stopped; the next call restarts it: {words}")

    def settle(self) -> None:
        """After a fault, give the other ranks a moment to reach the calls in which they will wait."""
        clock = FairClock()
        pids = [rank.pid for rank in self.ranks if rank.pid]
        deadline = time.monotonic() + 10 * SETTLE
        self.poll()
        while not self.diagnosis.at_rest() and clock.tick(pids) < SETTLE and time.monotonic() < deadline:
            self.poll()

    def dump_stacks(self) -> None:
        """Record where each rank is. faulthandler answers SIGUSR1 even in C code that holds the GIL."""
        files = [self.folder / f"{ledger.rank}.stack" for ledger in self.ledgers]
        asked = []
        for rank, file in zip(self.ranks, files, strict=True):
            if rank.pid and not rank.ledger.stopped and file.exists():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.SIGUSR1)
                    asked.append(file)
        deadline = time.monotonic() + SETTLE
        while time.monotonic() < deadline and not all(b"<module>" in f.read_bytes() for f in asked):
            time.sleep(0.005)
        for ledger, file in zip(self.ledgers, files, strict=True):
            if file.exists():
                ledger.stack = source.parse_dump(file.read_text(errors="replace"))

    def stopped(self) -> Stopped:
        self.dump_stacks()
        started = [rank.ledger for rank in self.ranks if rank.pid]
        return Stopped.describing({ledger.rank: self.diagnosis.state(ledger) for ledger in started})

    def error(self, fault: Fault | None) -> RankError:
        assert fault is not None  # ledgers only grow, so a fault once seen stays
        return RankError.describing(fault, [self.diagnosis.state(ledger) for ledger in self.ledgers])
