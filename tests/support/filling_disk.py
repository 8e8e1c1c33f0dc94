"""The trainer in $TRAINER, whose writes find no room once it has sealed a checkpoint."""

import os
import resource
import runpy
import signal

from labkit.finetune.training.run import Run

seal = Run.seal_checkpoint


def seal_and_fill(run, steps_done):
    seal(run, steps_done)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


Run.seal_checkpoint = seal_and_fill
runpy.run_module(os.environ["TRAINER"], run_name="__main__")
