"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script


def scripts(ranks: int) -> list[Script]:
    depths = "1 1" if ranks == 2 else "2"  # the tiny model has two layers
    return [Script("train_pipeline.py", f"--depths {depths} --lr 3e-3", needs_bf16=True)]
