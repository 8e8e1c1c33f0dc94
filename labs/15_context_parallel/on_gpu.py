"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script


def scripts(ranks: int) -> list[Script]:
    return [Script("train_context.py", "--lr 3e-3", needs_bf16=True)]
