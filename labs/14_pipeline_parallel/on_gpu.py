"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script


def scripts(ranks: int) -> list[Script]:
    return [Script("train_pipeline.py", "--depths 1 1 --lr 3e-3", needs_bf16=True, least_cards=2)]
