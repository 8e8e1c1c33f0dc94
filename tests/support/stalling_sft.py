"""`labkit.sft`, stuck in the middle of saving checkpoint 4: the weights and the optimizer are written, and the step is not."""

import os
import sys
import time
from pathlib import Path

from labkit import sft
from labkit.finetune.training import startup

with startup.heavy_imports():
    from transformers import Trainer

save = Trainer._save_optimizer_and_scheduler


def stall(trainer, folder):
    save(trainer, folder)
    if trainer.state.global_step == 4:
        Path(f"stalled-{os.getpid()}").touch()
        time.sleep(3600)


Trainer._save_optimizer_and_scheduler = stall
sys.exit(sft.main())
