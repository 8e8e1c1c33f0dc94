"""Make sure that a fine-tuned model ends its answers, wherever it is loaded.

`generate` stops only at the tokens that the model's generation config names. A chat template that the model was not
made for ends each answer with another token, and that has two consequences for an adapter:

1. PEFT always takes the base model's generation config. So each row also teaches the base model's own stop token.
2. The template's special tokens were never trained, and LoRA does not reach their rows in the embedding and the
   output head. So those rows must train too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from labkit.errors import UserError
from labkit.finetune.data import encoding

if TYPE_CHECKING:
    import torch

_PROBE = {"messages": [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "An answer"}]}
# Untrained rows differ only by their random start. In SmolLM2-135M, the end-of-turn token's row is 1.4% of its length
# away from its nearest neighbour. In the Instruct model it is 14% away, and the row of an ordinary word 60% or more.
_TWIN_DISTANCE = 0.03


def stop_tokens(generation_config: Any) -> list[int]:
    """Return the tokens at which `generate` stops. A generation config names none, one or several."""
    known = generation_config.eos_token_id
    if known is None:
        return []
    return [known] if isinstance(known, int) else list(known)


def end_of_turn(tokenizer: Any) -> int | None:
    """Return the special token that ends an answer in training, or None if the template ends it with plain text."""
    try:
        tokens = encoding.Encoder(tokenizer).encode(_PROBE)
    except UserError:  # the template may need a system message, say
        return None
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    for token in reversed(tokens.ids[tokens.loss].tolist()):
        if token in special:
            return token
        if tokenizer.decode([token]).strip():  # only white space may follow the special token
            break
    return None


def add_stop_tokens(model: Any, tokenizer: Any) -> None:
    """Have `generate` stop where the chat template ends an answer."""
    stops = stop_tokens(model.generation_config)
    for token in (tokenizer.eos_token_id, end_of_turn(tokenizer)):
        if token is not None and token not in stops:
            stops.append(token)
            model.generation_config.eos_token_id = stops


def closing_token(own_stops: list[int], tokenizer: Any, *, is_adapter: bool) -> int | None:
    """Return the token to add after a chat's last answer, or None if the template's ending already stops the model."""
    ending = end_of_turn(tokenizer)
    if ending is not None and (ending in own_stops or not is_adapter):
        return None  # a whole model is saved with its own generation config, which names that ending
    if own_stops and tokenizer.eos_token_id not in own_stops:
        return own_stops[0]
    return None if ending == tokenizer.eos_token_id else tokenizer.eos_token_id


def looks_untrained(head: torch.Tensor, token: int) -> bool:
    """Return whether the token's row in the output head, [vocabulary, hidden], is almost equal to another row."""
    import torch

    row = head[token].float()
    distances = torch.cat([(block.float() - row).norm(dim=1) for block in head.split(4096)])  # [vocabulary]
    distances[token] = row.norm() / _TWIN_DISTANCE  # it is not its own twin, unless it is all zeros
    return bool(distances.min() <= _TWIN_DISTANCE * row.norm())
