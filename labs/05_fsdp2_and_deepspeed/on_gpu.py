"""How `labkit verify --gpu` launches this lab's scripts."""

from labkit.finetune.acceptance.scripts import Script

_FLAGS = "--steps 10 --global-batch 16 --lr 3e-3 --max-norm 1.0"


def scripts(ranks: int) -> list[Script]:
    return [
        Script("train_fsdp.py", f"{_FLAGS} --save-every 5 --bf16", needs_bf16=True),
        Script("train_deepspeed.py", _FLAGS, needs=("deepspeed",)),
    ]
