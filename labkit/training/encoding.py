"""Tokenize examples, and mark the tokens that carry loss: the assistant's words and its stop token."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from labkit.errors import UserError
from labkit.training.conversations import Example
from labkit.training.orders import Conversation

IGNORED = -100  # the label that cross-entropy skips
_MARK = "\ue000"  # a private-use character, to find where a template puts a message


@dataclass
class Encoded:
    rows: list[dict[str, list[int]]]  # input_ids and labels, cut to the maximum length
    lengths: list[int]  # of every example, before cutting
    truncated: int
    dropped: int  # left with no token to learn, and so not in `rows`


def encode_all(examples: list[Example], tokenizer: Any, max_length: int) -> Encoded:
    encoded = Encoded([], [], 0, 0)
    stops = _stops(tokenizer)
    for number, example in enumerate(examples, 1):
        try:
            ids, labels = _encode(example, tokenizer, stops)
        except UserError as error:
            raise UserError(f"Example {number}: {error}") from None
        encoded.lengths.append(len(ids))
        encoded.truncated += len(ids) > max_length
        if any(label != IGNORED for label in labels[1:max_length]):  # nothing predicts the first token
            encoded.rows.append({"input_ids": ids[:max_length], "labels": labels[:max_length]})
        else:
            encoded.dropped += 1
    return encoded


def encode(example: Example, tokenizer: Any) -> tuple[list[int], list[int]]:
    """One example's tokens and labels, uncut."""
    return _encode(example, tokenizer, _stops(tokenizer))


def _stops(tokenizer: Any) -> set[int]:
    return {i for i, token in tokenizer.added_tokens_decoder.items() if token.special} | {tokenizer.eos_token_id}


def _encode(example: Example, tokenizer: Any, stops: set[int]) -> tuple[list[int], list[int]]:
    if isinstance(example, str):
        ids = tokenizer(example)["input_ids"]
        if ids[:2] == [tokenizer.bos_token_id] * 2:
            ids = ids[1:]
        ids += [tokenizer.eos_token_id] * (ids[-1] != tokenizer.eos_token_id)
        return ids, list(ids)
    text = _render(example, tokenizer)
    # The template has already written any BOS token; the tokenizer must not add a second.
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = found["input_ids"], found["offset_mapping"]
    labels = [IGNORED] * len(ids)
    for turn, message in enumerate(example):
        if message["role"] != "assistant":
            continue
        start, end = _place_of(turn, example, text, tokenizer)
        for i, (left, right) in enumerate(offsets):
            if right > start and (left < end or ids[i] in stops or text[left:right].isspace()):
                labels[i] = ids[i]
            if left >= end and (ids[i] in stops or not text[left:right].isspace()):
                break
    last = max((i for i, label in enumerate(labels) if label != IGNORED), default=len(ids) - 1)
    ids, labels = ids[: last + 1], labels[: last + 1]
    if ids[-1] not in stops:
        ids, labels = [*ids, tokenizer.eos_token_id], [*labels, tokenizer.eos_token_id]
    return ids, labels


def _place_of(turn: int, chat: Conversation, text: str, tokenizer: Any) -> tuple[int, int]:
    """Where a message stands in the rendered text. Searching for it could find the same words elsewhere."""
    marked = [*chat[:turn], {**chat[turn], "content": _MARK * 3}, *chat[turn + 1 :]]
    before, _, after = _render(marked, tokenizer).partition(_MARK * 3)
    return len(os.path.commonprefix([before, text])), len(text) - len(os.path.commonprefix([after[::-1], text[::-1]]))


def _render(chat: Conversation, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError as error:
        raise UserError(f"the model's chat template refuses it ({error}).") from None
