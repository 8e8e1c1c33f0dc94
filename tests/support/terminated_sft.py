"""The trainer in $TRAINER. In step 3 it sends SIGTERM to its last rank alone, or with $SIGNAL_TO, to its launcher.

The launcher's ranks then dawdle for $DAWDLE seconds, as a large step and its checkpoint would.
"""

import os
import runpy
import signal
import time
from pathlib import Path

from labkit.finetune.training import startup

with startup.heavy_imports():
    from labkit.finetune.training.run import Run

end_step = Run.end_step
is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def signal_and_end_step(run, steps_done, *others):
    if steps_done == 3:
        target = os.environ.get("SIGNAL_TO", "rank")
        if target == "nobody":  # the test will
            Path(f"in-step-3-{os.getpid()}").touch()
        elif is_last_rank:
            os.kill(os.getppid() if target == "launcher" else os.getpid(), signal.SIGTERM)
        while target != "rank" and not run.preemption._has_signal:
            time.sleep(0.05)
        time.sleep(float(os.environ.get("DAWDLE", 0)))
    end_step(run, steps_done, *others)


Run.end_step = signal_and_end_step
runpy.run_module(os.environ.get("TRAINER", "labkit.sft"), run_name="__main__")
