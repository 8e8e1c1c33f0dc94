"""Print each step as it ends, and keep its time for the report."""

from __future__ import annotations

import time

from labkit.training import launch

LINES = 10  # about this many are printed, and one whenever PATIENCE seconds have passed
PATIENCE = 5.0


class Progress:
    """Whole lines, not a bar: a `%%bash` cell shows output a line at a time."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.marks: list[tuple[float, float]] = []  # the time and the tokens so far, after each step
        self.begin()

    def begin(self) -> None:
        self.began = self.printed = time.perf_counter()

    def step(self, number: int, loss: float, tokens: float) -> None:
        now, total = time.perf_counter(), self.total
        self.marks.append((now, tokens))
        if (
            len(self.marks) == 1
            or number == total
            or number % max(1, total // LINES) == 0
            or now - self.printed > PATIENCE
        ):
            self.printed = now
            left = (now - self.began) / len(self.marks) * (total - number)
            launch.say(f"step {number:>{len(str(total))}}/{total}  loss {loss:.4f}  {left:4.0f} s left")

    def tokens_per_second(self, warm_up: int = 1) -> float | None:
        """Tokens that are not padding, over all ranks, after the steps of warm-up."""
        if len(self.marks) <= warm_up:
            return None
        (start, first), (end, last) = self.marks[warm_up - 1], self.marks[-1]
        return (last - first) / (end - start)
