"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script

from ..common.checks import digits


def scripts(ranks: int) -> list[Script]:
    flags = "--steps 15 --length 6 --batch 32 --lr 5e-4"
    return [
        Script(
            "train_async.py",
            flags,
            data="prompts.jsonl",
            needs_bf16=True,
            least_cards=2,
            save_task=digits.save_task,
            tolerance=digits.TOLERANCE_WITH_SAMPLING,
        )
    ]
