"""Print a line as steps end, and measure the run's speed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from labkit.ranks.launcher import print_on_main

PROGRESS_LINES = 10  # a run prints about this many lines
PATIENCE = 5.0  # it also prints a line once this many seconds have passed


class Progress:
    """Prints lines and not a bar, because a `%%bash` cell shows its output one line at a time."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.marks: list[tuple[float, float]] = []  # the time and the tokens so far, after each step
        self.paused_seconds = 0.0
        self.begin()

    def begin(self) -> None:
        self.began = self.last_printed = time.perf_counter()

    def step(self, steps_done: int, loss: float, tokens_so_far: float) -> None:
        now = time.perf_counter()
        self.marks.append((now - self.paused_seconds, tokens_so_far))
        is_first_or_last = len(self.marks) == 1 or steps_done == self.steps
        is_due = steps_done % max(1, self.steps // PROGRESS_LINES) == 0 or now - self.last_printed > PATIENCE
        if is_first_or_last or is_due:
            self.last_printed = now
            seconds_left = (now - self.began) / len(self.marks) * (self.steps - steps_done)
            width = len(str(self.steps))
            print_on_main(f"step {steps_done:>{width}}/{self.steps}  loss {loss:.4f}  {seconds_left:4.0f} s left")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the measured speed."""
        began = time.perf_counter()
        yield
        self.paused_seconds += time.perf_counter() - began

    def evaluated(self, steps_done: int, loss: float) -> None:
        print_on_main(f"step {steps_done:>{len(str(self.steps))}}/{self.steps}  validation loss {loss:.4f}")

    def tokens_per_second(self, untimed_steps: int = 1) -> float | None:
        """Return the speed of all ranks together, without padding and without the first steps."""
        if len(self.marks) <= untimed_steps:
            return None
        start, tokens_at_start = self.marks[untimed_steps - 1]
        end, tokens_at_end = self.marks[-1]
        return (tokens_at_end - tokens_at_start) / (end - start)
