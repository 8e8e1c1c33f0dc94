"""Tokenize examples, and mark the tokens that carry loss: the assistant's words and its stop token."""

from __future__ import annotations

import itertools
import os
import statistics
from dataclasses import dataclass
from typing import Any

from labkit.data.conversations import Conversation, Data, Example
from labkit.errors import UserError

Row = dict[str, list[int]]  # input_ids and labels; and seq_lengths, if it holds several examples
IGNORED = -100  # the label that cross-entropy skips
_MARK = "\ue000"  # a private-use character, to find where a template puts a message


@dataclass
class Encoded:
    rows: list[Row]  # cut to the sequence length
    lengths: list[int]  # of every example, before cutting
    truncated: int
    dropped: int  # left with no token to learn, and so not in `rows`


def encode_all(examples: list[Example], tokenizer: Any, seq_len: int) -> Encoded:
    encoded = Encoded([], [], 0, 0)
    stops = _stop_tokens(tokenizer)
    for number, example in enumerate(examples, 1):
        try:
            ids, labels = _encode(example, tokenizer, stops)
        except UserError as error:
            raise UserError(f"Example {number}: {error}") from None
        encoded.lengths.append(len(ids))
        if len(ids) > seq_len:
            encoded.truncated += 1
        if any(label != IGNORED for label in labels[1:seq_len]):  # nothing predicts the first token
            encoded.rows.append({"input_ids": ids[:seq_len], "labels": labels[:seq_len]})
        else:
            encoded.dropped += 1
    return encoded


def encode(example: Example, tokenizer: Any) -> tuple[list[int], list[int]]:
    """One example's tokens and labels, uncut."""
    return _encode(example, tokenizer, _stop_tokens(tokenizer))


def _stop_tokens(tokenizer: Any) -> set[int]:
    return {i for i, token in tokenizer.added_tokens_decoder.items() if token.special} | {tokenizer.eos_token_id}


def _encode(example: Example, tokenizer: Any, stops: set[int]) -> tuple[list[int], list[int]]:
    if isinstance(example, str):
        return _encode_text(example, tokenizer)
    return _encode_chat(example, tokenizer, stops)


def _encode_text(text: str, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Every token carries loss."""
    ids = tokenizer(text)["input_ids"]
    if ids[:2] == [tokenizer.bos_token_id] * 2:  # the text began with one, and the tokenizer added another
        ids = ids[1:]
    if ids[-1] != tokenizer.eos_token_id:
        ids.append(tokenizer.eos_token_id)
    return ids, list(ids)


def _encode_chat(chat: Conversation, tokenizer: Any, stops: set[int]) -> tuple[list[int], list[int]]:
    text = _render(chat, tokenizer)
    # The template has already written any BOS token; the tokenizer must not add a second.
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = tokens["input_ids"], tokens["offset_mapping"]
    labels = [IGNORED] * len(ids)
    for turn, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        # Label the tokens of the message, then any white space after it, and the stop token that ends it.
        start, end = _place_of(turn, chat, text, tokenizer)
        for i, (left, right) in enumerate(offsets):
            is_stop = ids[i] in stops
            is_space = text[left:right].isspace()
            if right > start and (left < end or is_stop or is_space):
                labels[i] = ids[i]
            if left >= end and (is_stop or not is_space):
                break

    # Nothing after the last label is worth computing, and the model must learn to stop there.
    last = max((i for i, label in enumerate(labels) if label != IGNORED), default=len(ids) - 1)
    ids = ids[: last + 1]
    labels = labels[: last + 1]
    if ids[-1] not in stops:
        ids.append(tokenizer.eos_token_id)
        labels.append(tokenizer.eos_token_id)
    return ids, labels


def _place_of(turn: int, chat: Conversation, text: str, tokenizer: Any) -> tuple[int, int]:
    """Where a message stands in the rendered text. Searching for it could find the same words elsewhere."""
    marked = [*chat[:turn], {**chat[turn], "content": _MARK * 3}, *chat[turn + 1 :]]
    before, _, after = _render(marked, tokenizer).partition(_MARK * 3)
    shared_start = os.path.commonprefix([before, text])
    shared_end = os.path.commonprefix([after[::-1], text[::-1]])
    return len(shared_start), len(text) - len(shared_end)


def _render(chat: Conversation, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError as error:
        raise UserError(f"the model's chat template refuses it ({error}).") from None


def summarise(data: Data, tokenizer: Any, seq_len: int, shown: Example) -> dict[str, Any]:
    """What a model would learn from the data, and token by token from the example `shown`."""
    encoded = encode_all(data.examples, tokenizer, seq_len)
    ids, labels = encode(shown, tokenizer)
    ids, labels = ids[:seq_len], labels[:seq_len]
    carries_loss = [position > 0 and label != IGNORED for position, label in enumerate(labels)]
    spans = []
    for loss, run in itertools.groupby(zip(ids, carries_loss, strict=True), key=lambda pair: pair[1]):
        spans.append({"text": tokenizer.decode([token for token, _ in run]), "loss": loss})
    lengths = encoded.lengths
    return {
        "format": data.format,
        "rows": len(data.examples),
        "sha256": data.sha256,
        "lengths": {"min": min(lengths), "median": statistics.median(lengths), "max": max(lengths)},
        "truncated": encoded.truncated,
        "nothing_to_learn": encoded.dropped,
        "loss_tokens": sum(label != IGNORED for row in encoded.rows for label in row["labels"][1:]),
        "example": {"input_ids": ids, "loss": carries_loss, "spans": spans},
    }
