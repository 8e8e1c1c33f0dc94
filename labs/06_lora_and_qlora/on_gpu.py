"""How `labkit verify --gpu` launches this lab's script."""

from labkit.finetune.acceptance.scripts import Script
from labkit.finetune.parallel import packed_codes


def scripts(ranks: int) -> list[Script]:
    strategy = "fsdp2" if packed_codes.FSDP2_SHARDS_INTEGERS else "ddp"  # the script stores its codes as uint8
    flags = "--steps 10 --batch 4 --lr 2e-3 --rank 8"
    return [
        Script("train_qlora.py", flags, data="chats.jsonl", strategy=strategy, needs=("bitsandbytes",), needs_bf16=True)
    ]
