"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script

from ..common.checks import digits


def scripts(ranks: int) -> list[Script]:
    flags = "--steps 10 --batch 8 --lr 3e-4 --beta 1"
    return [
        Script("train_dpo.py", flags, data="pairs.jsonl", strategy="fsdp2", needs_bf16=True, save_task=digits.save_task)
    ]
