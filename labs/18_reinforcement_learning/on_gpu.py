"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script

from ..common.checks import digits


def scripts(ranks: int) -> list[Script]:
    flags = "--steps 20 --batch 32 --group 8 --length 6 --lr 1e-3"
    return [
        Script(
            "train_grpo.py",
            flags,
            data="prompts.jsonl",
            strategy="fsdp2",
            needs_bf16=True,
            save_task=digits.save_task,
            tolerance=digits.TOLERANCE_WITH_SAMPLING,
        )
    ]
