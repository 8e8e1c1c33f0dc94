"""Print each step as it ends, and keep the numbers for the report."""

from __future__ import annotations

import time
from typing import Any

from transformers import TrainerCallback

LINES = 25  # about this many are printed, and one whenever PATIENCE seconds have passed
PATIENCE = 10.0


class Progress(TrainerCallback):
    """Whole lines, not a bar: a `%%bash` cell shows output a line at a time."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.began = self.printed = time.perf_counter()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        now = time.perf_counter()
        self.steps.append({**logs, "time": now})
        step, total = state.global_step, state.max_steps
        due = step in (1, total) or step % max(1, total // LINES) == 0 or now - self.printed > PATIENCE
        if due and state.is_world_process_zero:
            self.printed = now
            left = (now - self.began) / len(self.steps) * (total - step)
            print(
                f"step {step:>{len(str(total))}}/{total}  loss {logs['loss']:.4f}  {left:4.0f} s left",
                flush=True,
            )

    def tokens_per_second(self) -> float | None:
        """Tokens that are not padding, over all ranks. The first step is warm-up, and is left out."""
        if len(self.steps) < 2:
            return None
        first, last = self.steps[0], self.steps[-1]
        return (last["num_tokens"] - first["num_tokens"]) / (last["time"] - first["time"])
