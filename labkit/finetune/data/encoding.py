"""Tokenize examples in batches, and mark the tokens that carry loss."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.errors import UserError
from labkit.finetune.data import conversations, progress
from labkit.finetune.data.builtin import Conversation
from labkit.finetune.data.conversations import Data
from labkit.finetune.data.formats import Chat, Example
from labkit.finetune.data.masks import Masked, Masker
from labkit.finetune.data.templates import Span

Row = dict[str, list[int]]  # it has input_ids and labels, and a packed row also has seq_lengths
IGNORED = -100  # the label that cross-entropy skips
BATCH_CHARACTERS = 100_000  # this much text goes to the tokenizer at once, which spreads it over the cores
PROMPTS_CHECKED = 200  # in this many rows, we check that the answer continues from the generation prompt


@dataclass
class Tokens:
    ids: np.ndarray  # [tokens]
    loss: np.ndarray  # [tokens], True where the model is taught to write that token

    def as_row(self) -> Row:
        ids = self.ids.astype(np.int64)
        return {"input_ids": ids.tolist(), "labels": np.where(self.loss, ids, IGNORED).tolist()}


@dataclass
class Counts:
    """A record of what cutting the examples to the sequence length did."""

    lengths: list[int] = field(default_factory=list)  # of every example, before cutting
    truncated: int = 0
    dropped: int = 0  # left with no token to learn
    tokens: int = 0  # in the examples that are kept, after cutting
    loss_tokens: int = 0


class Encoder:
    def __init__(self, tokenizer: Any, closing_token: int | None = None) -> None:
        """Make an encoder. If `closing_token` is given, it is added after the last answer of each conversation."""
        self.tokenizer = tokenizer
        self.closing_token = closing_token
        self.maskers: dict[str, Masker] = {}  # a tokenizer may have a second template, for chats with tools
        self.unmet_prompts: Counter[str] = Counter()
        self.prompts_checked = 0

    def notes(self, *, only_unusual: bool = False) -> list[str]:
        """Return sentences that say how the examples so far were masked."""
        maskers = self.maskers.values()
        notes = [warning for masker in maskers if (warning := masker.warning())]
        if not only_unusual:
            notes += [masker.describe() for masker in maskers]
        for prompt, rows in self.unmet_prompts.most_common(1):
            notes.append(
                f"The generation prompt ends in {prompt!r}, and in {rows} of the {self.prompts_checked} rows checked the answer "
                "does not continue from there. Those rows teach the template's other thinking mode, so when you use "
                "the model, set enable_thinking to the opposite of its default."
            )
        return notes

    def encode_each(self, data: Data) -> Iterator[Tokens]:
        """Yield the tokens of each good example, uncut. A bad example goes to `data.reject`."""
        batch: list[Masked] = []
        characters = 0
        for index in progress.bar(range(len(data)), "Tokenizing", len(data)):
            example = data[index]
            try:
                masked = self._mask(example)
                if isinstance(example, dict):
                    self.require_a_prompt(example, masked.text)
            except UserError as error:
                data.reject(data.places[index], error)
                continue
            batch.append(masked)
            data.unused.update(masked.unused)
            if index < PROMPTS_CHECKED:
                self._check_prompt(example)
            characters += len(masked.text)
            if characters >= BATCH_CHARACTERS:
                yield from self._tokenize(batch)
                batch = []
                characters = 0
        yield from self._tokenize(batch)

    def encode(self, example: Example) -> Tokens:
        return next(self._tokenize([self._mask(example)]))

    def require_a_prompt(self, chat: Chat, text: str) -> None:
        """Refuse a chat whose answer the template would never ask for. `text` is the chat under the template."""
        self._masker_of(chat).require_a_prompt(chat, text)

    def _masker_of(self, chat: Chat) -> Masker:
        several = self.tokenizer.chat_template
        name = "tool_use" if "tools" in chat and isinstance(several, dict) and "tool_use" in several else ""
        if name not in self.maskers:
            self.maskers[name] = Masker(self.tokenizer, name or None)
        return self.maskers[name]

    def _mask(self, example: Example) -> Masked:
        if isinstance(example, str):
            return Masked(example, spans=[])
        return self._masker_of(example).mask(example)

    def _check_prompt(self, example: Example) -> None:
        if isinstance(example, dict) and (masker := self._masker_of(example)).by_blocks:
            self.prompts_checked += 1
            if prompt := masker.unmet_prompt(example):
                self.unmet_prompts[prompt] += 1

    def _tokenize(self, batch: list[Masked]) -> Iterator[Tokens]:
        chats = [masked.text for masked in batch if masked.spans]
        texts = [masked.text for masked in batch if not masked.spans]
        # A template has already written any BOS token, and the tokenizer must not add a second.
        of_chats = iter(self._encodings(chats, add_special_tokens=False))
        of_texts = iter(self._encodings(texts, add_special_tokens=True))
        for masked in batch:
            if masked.spans:
                yield _closed(_chat_tokens(next(of_chats), masked.spans), self.closing_token)
            else:
                yield _text_tokens(next(of_texts).ids, self.tokenizer)

    def _encodings(self, texts: list[str], *, add_special_tokens: bool) -> list[Any]:
        if not texts:
            return []
        batch = self.tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False)
        if batch.encodings is None:
            raise UserError("This model's tokenizer gives no character offsets, and the loss mask needs them.")
        return batch.encodings


def _chat_tokens(encoding: Any, spans: list[Span]) -> Tokens:
    """Mark the tokens that carry loss: those with any character inside one of the `spans`."""
    positions = range(len(encoding))
    loss = np.zeros(len(encoding), bool)
    for start, end in spans:
        first = bisect.bisect_right(positions, start, key=lambda token: encoding.token_to_chars(token)[1])
        past_last = bisect.bisect_left(positions, end, key=lambda token: encoding.token_to_chars(token)[0])
        loss[first:past_last] = True
    return Tokens(np.array(encoding.ids, np.int32), loss)


def _closed(tokens: Tokens, closing_token: int | None) -> Tokens:
    """End the example with `closing_token`, right after its last token that carries loss."""
    if closing_token is None or not tokens.loss.any():
        return tokens
    end = np.flatnonzero(tokens.loss)[-1] + 1
    if tokens.ids[end - 1] == closing_token:
        return tokens
    return Tokens(np.append(tokens.ids[:end], np.int32(closing_token)), np.append(tokens.loss[:end], True))


def _text_tokens(ids: list[int], tokenizer: Any) -> Tokens:
    """Return plain text's tokens, which all carry loss and end with the end-of-sequence token."""
    if ids[:2] == [tokenizer.bos_token_id] * 2:  # the text began with one, and the tokenizer added another
        ids = ids[1:]
    if ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    return Tokens(np.array(ids, np.int32), np.ones(len(ids), bool))


def cut(examples: Iterator[Tokens], seq_len: int, counts: Counts) -> Iterator[Tokens]:
    """Yield the first `seq_len` tokens of each example, unless none of them carries loss."""
    for tokens in examples:
        counts.lengths.append(len(tokens.ids))
        if len(tokens.ids) > seq_len:
            counts.truncated += 1
            tokens = Tokens(tokens.ids[:seq_len].copy(), tokens.loss[:seq_len].copy())
        loss_tokens = int(np.count_nonzero(tokens.loss[1:]))  # nothing predicts the first token
        if loss_tokens == 0:
            counts.dropped += 1
            continue
        counts.tokens += len(tokens.ids)
        counts.loss_tokens += loss_tokens
        yield tokens


def rows_of(chats: list[Conversation], tokenizer: Any) -> list[Row]:
    """Return the rows of a few conversations, for the labs."""
    return [tokens.as_row() for tokens in Encoder(tokenizer).encode_each(conversations.of_conversations(chats))]
