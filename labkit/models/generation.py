"""Have a model write: the answers to held-out questions, or its side of a conversation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit import noise
from labkit.data.builtin import Conversation
from labkit.errors import UserError
from labkit.models import loading

if TYPE_CHECKING:
    import pandas as pd


def add_stop_tokens(model: Any, tokenizer: Any) -> None:
    """A model learns to end its turn as its template does, and `generate` stops only at the tokens that it is told of."""
    stops = _stop_tokens(model)
    for token in (tokenizer.eos_token_id, _end_of_turn(tokenizer)):
        if token is not None and token not in stops:
            stops.append(token)
            model.generation_config.eos_token_id = stops


def _stop_tokens(model: Any) -> list[int]:
    """Its generation config names none, one or several."""
    known = model.generation_config.eos_token_id
    if known is None:
        return []
    return [known] if isinstance(known, int) else list(known)


def _end_of_turn(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # a template is a program, and may raise anything
        return None
    ending = tokenizer(text.rpartition("An answer")[2].strip(), add_special_tokens=False)["input_ids"]
    first = tokenizer.added_tokens_decoder.get(ending[0]) if ending else None
    return ending[0] if first is not None and first.special else None


def reply(
    model: Any, tokenizer: Any, chat: Conversation, *, max_new_tokens: int, temperature: float, streamer: Any = None
) -> tuple[str, bool]:
    """The assistant's next message, and whether the model ended it. At temperature 0 it takes its likeliest tokens."""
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
    has_ended = written[-1] in _stop_tokens(model)
    return tokenizer.decode(written, skip_special_tokens=True).strip(), has_ended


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
