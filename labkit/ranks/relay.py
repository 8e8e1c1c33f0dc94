"""Pass a rank's output on as it comes, a labelled line at a time."""

from __future__ import annotations

import codecs
import os
import re
import time
from collections.abc import Callable

LIMIT = 1_000_000  # characters for each stream of each rank; a browser tab does not survive much more
PATIENCE = 0.5  # seconds that an unfinished line waits for its end
_CHATTER = re.compile(r"\[Gloo\] Rank \d+ is connected to .*")


class Relay:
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
        if self.shown > LIMIT:
            return
        *lines, rest = re.split(r"\r\n|[\r\n]", self.partial + self.decoder.decode(data))
        if lines or not self.partial:
            self.since = time.monotonic()
        self.partial = rest
        if rest and (last or len(rest) > LIMIT or time.monotonic() - self.since > PATIENCE):
            lines.append(rest)
            self.partial = ""
        text = "".join(f"[rank {self.rank}] {line}\n" for line in lines if not _CHATTER.fullmatch(line))
        room = LIMIT - self.shown
        self.shown += len(text)
        if self.shown > LIMIT:
            text = f"{text[:room]}\n[rank {self.rank}] (output past {LIMIT:,} characters is dropped)\n"
        if text:
            self.write(text)
