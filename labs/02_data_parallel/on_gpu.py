"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script


def scripts(ranks: int) -> list[Script]:
    return [Script("train_ddp.py", "--epochs 1 --batch 32 --lr 3e-3")]
