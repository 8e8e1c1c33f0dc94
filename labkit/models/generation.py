"""Put held-out questions to a model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from labkit import noise
from labkit.data.builtin import Conversation
from labkit.models import loading

if TYPE_CHECKING:
    import pandas as pd


def ask(
    model: str | Path, conversations: list[Conversation], *, max_new_tokens: int = 12, device: str = "cpu"
) -> pd.DataFrame:
    """Hide each conversation's last message and have the model write it, always taking its likeliest token."""
    import pandas as pd

    noise.quieten_hugging_face()
    tokenizer = loading.load_tokenizer(str(model))
    network = loading.load_model(str(model), dtype="float32" if device == "cpu" else "auto").to(device).eval()
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in conversations],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
    )
    batch = tokenizer(prompts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
    tokens = network.generate(
        **batch.to(device),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
    )
    replies = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    table = pd.DataFrame(
        {
            "request": [chat[-2]["content"] for chat in conversations],
            "wanted": [chat[-1]["content"] for chat in conversations],
            "answer": [reply.strip() for reply in replies],
        }
    )
    return table.assign(right=table["answer"] == table["wanted"])
