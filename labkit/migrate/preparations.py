"""How earlier releases prepared a run's rows. A run that one of them began needs this to stay on its loss curve."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit.finetune.data import messages
from labkit.finetune.data.conversations import Data
from labkit.finetune.data.encoding import Encoder, Tokens
from labkit.finetune.data.formats import Chat, Example, Reader, tidy
from labkit.finetune.training.preparation import Preparation

_MARK = "\ue000" * 3  # private-use characters, which show where a template puts a message
_UNKNOWN_TO_0_1_0 = {"history", "tools", "functions", "chat_template_kwargs", *messages.WEIGHT_FIELDS}


class _EncoderOfAnyAnswer(Encoder):
    """0.2.0 also trained on an answer that did not continue from the template's generation prompt."""

    def require_a_prompt(self, chat: Chat, text: str) -> None:
        pass


class _ReaderOfTidyText(Reader):
    """0.1.0 read only the role and the text of each message, and tidied every text."""

    def read(self, value: Any) -> tuple[str, Example, list[str]]:
        if isinstance(value, dict):
            value = {name: tidy(cell) if isinstance(cell, str) else cell for name, cell in value.items()}
        format, example, unused = Reader(self.columns, self.ignored | _UNKNOWN_TO_0_1_0).read(value)
        if isinstance(example, dict):
            turns = [{"role": turn["role"], "content": tidy(turn.get("content", ""))} for turn in example["messages"]]
            example = {"messages": turns}
        return format, example, unused


class _EncoderOfAnswers(Encoder):
    """0.1.0 used the model's own template, and gave loss to the text of each answer and to its stop token."""

    def encode_each(self, data: Data) -> Iterator[Tokens]:
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        stops = special | {self.tokenizer.eos_token_id}
        for index in range(len(data)):
            example = data[index]
            if isinstance(example, str):
                yield self.encode(example)
            else:
                yield self._encode_chat(example["messages"], stops)

    def _encode_chat(self, chat: list[dict[str, str]], stops: set[int]) -> Tokens:
        text = self.tokenizer.apply_chat_template(chat, tokenize=False)
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids = tokens["input_ids"]
        loss = [False] * len(ids)
        for turn, message in enumerate(chat):
            if message["role"] != "assistant":
                continue
            start, end = self._span_of(chat, turn, text)
            for i, (left, right) in enumerate(tokens["offset_mapping"]):
                is_stop = ids[i] in stops
                is_space = text[left:right].isspace()
                if right > start and (left < end or is_stop or is_space):
                    loss[i] = True
                if left >= end and (is_stop or not is_space):
                    break

        last = max((i for i, has_loss in enumerate(loss) if has_loss), default=len(ids) - 1)
        del ids[last + 1 :], loss[last + 1 :]
        if ids[-1] not in stops:
            ids.append(self.tokenizer.eos_token_id)
            loss.append(True)
        return Tokens(np.array(ids), np.array(loss))

    def _span_of(self, chat: list[dict[str, str]], turn: int, text: str) -> tuple[int, int]:
        """Return where one message starts and ends in the chat's `text`."""
        marked = [*chat[:turn], chat[turn] | {"content": _MARK}, *chat[turn + 1 :]]
        before, _, after = self.tokenizer.apply_chat_template(marked, tokenize=False).partition(_MARK)
        start = len(os.path.commonprefix([before, text]))
        end = len(text) - len(os.path.commonprefix([after[::-1], text[::-1]]))
        return start, end


def _pack_into_later_rows(lengths: list[int], seq_len: int) -> list[list[int]]:
    """Pack by best fit decreasing, as 0.1.0 did. Of two equally full rows it filled the later, and TRL the earlier."""
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}  # the packs that have this many tokens free
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        room = min((free for free in by_room if free >= lengths[index]), default=None)
        if room is None:
            room = seq_len
            packs.append([])
            target = packs[-1]
        else:
            target = by_room[room].pop()
            if not by_room[room]:
                del by_room[room]
        target.append(index)
        by_room.setdefault(room - lengths[index], []).append(target)
    return packs


OF_0_2_0 = Preparation(
    name="0.2.0",
    encoder=_EncoderOfAnyAnswer,
    split_keys=lambda data: range(len(data)),  # two copies of a row could go to different sides
    teaches_stopping=False,
)
OF_0_1_0 = Preparation(
    name="0.1.0",
    masks="v1",
    reader=_ReaderOfTidyText,
    encoder=_EncoderOfAnswers,
    pack=_pack_into_later_rows,
    teaches_stopping=False,
)
BY_NAME = {preparation.name: preparation for preparation in (OF_0_1_0, OF_0_2_0)}
