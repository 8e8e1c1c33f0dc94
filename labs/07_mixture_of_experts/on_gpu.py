"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script


def scripts(ranks: int) -> list[Script]:
    flags = "--steps 10 --batch 4 --lr 2e-3 --rank 16"
    return [Script("train_experts.py", flags, model="tiny-moe", data="chats.jsonl", strategy="fsdp2", needs_bf16=True)]
