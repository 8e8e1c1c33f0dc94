"""Generate text with a model: its answers to held-out questions, or its side of a conversation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit import noise
from labkit.errors import UserError
from labkit.finetune.data.builtin import Conversation
from labkit.finetune.models import loading, stopping

if TYPE_CHECKING:
    import pandas as pd


def reply(
    model: Any, tokenizer: Any, chat: Conversation, *, max_new_tokens: int, temperature: float, streamer: Any = None
) -> tuple[str, bool]:
    """Return the assistant's next message, and whether the model ended it. Temperature 0 takes the likeliest tokens."""
    try:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise UserError(f"The chat template refuses this conversation ({str(error)[:200]}).") from None
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").to(model.device)
    length = inputs["input_ids"].shape[1]
    context = getattr(model.config, "max_position_embeddings", None) or length + max_new_tokens
    if length >= context:
        raise UserError(f"The conversation has {length:,} tokens, and the model reads at most {context:,}.")
    sampling = {"do_sample": True, "temperature": temperature} if temperature > 0 else {"do_sample": False}
    tokens = model.generate(
        input_ids=inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        max_new_tokens=min(max_new_tokens, context - length),
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
        streamer=streamer,
        **sampling,
    )
    written = tokens[0, length:].tolist()
    has_ended = written[-1] in stopping.stop_tokens(model.generation_config)
    return tokenizer.decode(written, skip_special_tokens=True).strip(), has_ended


def ask(
    model: str | Path, conversations: list[Conversation], *, max_new_tokens: int = 12, device: str = "cpu"
) -> pd.DataFrame:
    """Hide each conversation's last message and have the model write it, always taking its likeliest token."""
    import pandas as pd

    noise.quieten_hugging_face()
    tokenizer = loading.load_tokenizer(str(model))
    network = loading.load_model(str(model), dtype="float32" if device == "cpu" else "auto").to(device).eval()
    stopping.add_stop_tokens(network, tokenizer)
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
