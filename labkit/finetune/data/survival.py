"""Check that a chat template has kept all the words of a conversation. Many templates drop some silently."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data.formats import Chat
from labkit.finetune.data.messages import Message, has_loss, parsed
from labkit.finetune.data.templates import Span, Template

_READ_BY_US = ("role", "content", "reasoning_content", "tool_calls", "weight")
_ADVICE = "use another --chat-template"


class Search:
    """Finds pieces of a text. Each search starts where the last one ended, so a long chat is read only once."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    def finds(self, piece: str) -> bool:
        for spelling in _spellings(piece.strip()):
            for start in (self.position, 0):
                if (found := self.text.find(spelling, start)) >= 0:
                    self.position = found + len(spelling)
                    return True
        return False


def _spellings(piece: str) -> Iterator[str]:
    """Yield the ways in which a template may print a text: as it is, or quoted as in JSON or in Python."""
    yield piece
    yield json.dumps(piece, ensure_ascii=False)[1:-1]
    yield json.dumps(piece)[1:-1]
    yield repr(piece)[1:-1]


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return an assistant's reasoning and its answer apart, because templates change the white space between them."""
    content = message.get("content", "")
    if "reasoning_content" in message or "</think>" not in content:
        return message.get("reasoning_content", ""), content
    reasoning, _, answer = content.partition("</think>")
    return reasoning.replace("<think>", "", 1), answer


def _words_of_calls(message: Message) -> Iterator[str]:
    """Yield the names and plain words in a message's tool calls. Templates differ in their quotes and numbers."""
    for call in message.get("tool_calls", ()):
        yield call["function"]["name"]
        for name, value in parsed(call["function"]["arguments"]).items():
            yield name
            if isinstance(value, str):
                yield from re.findall(r"[A-Za-z0-9]+", value)[-1:]


def check(chat: Chat, text: str, spans: list[Span], template: Template) -> set[str]:
    """Refuse a chat whose words the template loses. Return the fields that it leaves out without harm to training.

    `spans` are those of the assistant's turns: one for each, unless the template joins or splits turns.
    """
    turns = [number for number, message in enumerate(chat["messages"], 1) if message["role"] == "assistant"]
    written = [Search(text[start:end]) for start, end in spans]
    if len(written) != len(turns):
        written = [Search("".join(search.text for search in written))] * len(turns)
    written_in_turn = dict(zip(turns, written, strict=True))

    unused = set()
    whole = Search(text)
    for number, message in enumerate(chat["messages"], 1):
        if message["role"] == "assistant":
            search = written_in_turn[number] if has_loss(message) else whole
            unused |= _check_assistant(message, number, search, whole, template, is_last=number == turns[-1])
        elif not whole.finds(message["content"]):
            raise UserError(f"the chat template leaves out message {number}, the {message['role']}'s: {_ADVICE}.")
        for name, value in message.items():
            is_ours = name in _READ_BY_US and (message["role"] == "assistant" or name in ("role", "content"))
            if not is_ours and not _is_printed(name, value, text, template):
                unused.add(f"{name} (in messages)")

    if "tools" in chat and template.render(chat | {"tools": None}) == text:
        unused.add("tools")
    for name in chat.get("chat_template_kwargs", {}).keys() - template.words:
        unused.add(f"{name} (in chat_template_kwargs)")
    return unused


def _is_printed(name: str, value: Any, text: str, template: Template) -> bool:
    if name not in template.words or name in _READ_BY_US:
        return False
    return not isinstance(value, str) or value in text


def _check_assistant(
    message: Message, number: int, written: Search, whole: Search, template: Template, *, is_last: bool
) -> set[str]:
    """Check one assistant's turn. Its words must be in `written`, the part of the `whole` text that carries loss."""
    reasoning, answer = split_reasoning(message)
    unused = set()
    if reasoning.strip() and not written.finds(reasoning):
        # Some models never see the reasoning of earlier turns, and some do not reason unless they are told to.
        if template.is_from_trl and Search(whole.text, whole.position).finds(reasoning):
            unused.add("reasoning (the template makes it part of the prompt, so it carries no loss)")
        elif not has_loss(message) or (template.is_from_trl and not is_last):
            unused.add("reasoning (the template removes it from earlier turns)")
        else:
            advice = f"{_ADVICE}, or --ignore-fields reasoning_content" if "reasoning_content" in message else _ADVICE
            raise UserError(f"the chat template leaves out the reasoning of message {number}: {advice}.")
    if not written.finds(answer):
        raise UserError(f"the chat template changes or leaves out the words of message {number}: {_ADVICE}.")
    if not all(map(written.finds, _words_of_calls(message))):
        raise UserError(f"the chat template leaves out the tool_calls of message {number}: {_ADVICE}.")
    return unused
