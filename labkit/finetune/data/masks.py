"""Find the parts of a conversation's text that carry loss: all that the model writes, from the prompt to its stop."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data import survival, templates
from labkit.finetune.data.formats import Chat
from labkit.finetune.data.messages import Message, has_loss
from labkit.finetune.data.templates import Span, Template

_SPACE = re.compile(r"\s*")
_PROBE = {
    "messages": [
        {"role": "user", "content": "First question"},
        {"role": "assistant", "content": "First answer"},
        {"role": "user", "content": "Second question"},
        {"role": "assistant", "content": "Second answer"},
    ]
}


@dataclass
class Masked:
    text: str
    spans: list[Span]  # those that carry loss, in order
    unused: set[str] = field(default_factory=set)  # the fields that the template left out


class Masker:
    """Masks by the template's `generation` blocks, as TRL does, or else by the ends of its generation prompts."""

    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        self.template = Template(tokenizer, name)
        self.by_blocks = self.template.has_blocks and (self.template.is_from_trl or self._blocks_are_right())

    def _blocks_are_right(self) -> bool:
        """Return whether each block starts where the generation prompt ends, and holds the answer and its ending."""
        messages = _PROBE["messages"]
        try:
            text, spans = self.template.render_with_blocks(_PROBE)
            prompts = [self.template.render(_PROBE, messages[:turn], generation_prompt=True) for turn in (1, 3)]
        except UserError:
            return False
        if len(spans) != len(prompts):
            return False
        for (start, end), prompt, answer in zip(spans, prompts, messages[1::2], strict=True):
            _, _, ending = text[start:end].partition(answer["content"])
            if text[:start].rstrip() != prompt.rstrip() or not ending.strip():
                return False
        return True

    def describe(self) -> str:
        if self.template.is_from_trl:
            return "TRL's training version of the chat template marks what carries loss."
        if self.by_blocks:
            return "The chat template's own generation blocks mark what carries loss."
        return "Loss runs from the end of each generation prompt to the stop token."

    def warning(self) -> str | None:
        if self.template.has_blocks and not self.by_blocks:
            return "The chat template's generation blocks miss the start or the end of an answer, so they are not used."
        if self.template.source == templates.PLAIN:
            return (
                "This model gets labkit's built-in chat template (User: and Assistant:), like any model that has "
                "no template of its own. To use another, pass --chat-template."
            )
        return None

    def unmet_prompt(self, chat: Chat) -> str:
        """Return the end of the generation prompt, such as `<think>`, if the first answer does not continue from it."""
        messages = chat["messages"]
        turn = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
        try:
            without = self.template.render(chat, messages[:turn])
            prompt = self.template.render(chat, messages[:turn], generation_prompt=True)
            text = self.template.render(chat, messages[: turn + 1])
        except UserError:
            return ""
        if turn == 0 or text.startswith(prompt.rstrip()):
            return ""
        return prompt.removeprefix(without)[-60:]

    def require_a_prompt(self, chat: Chat, text: str) -> None:
        """Refuse a chat that continues from no generation prompt, with or without thinking. `text` is the chat's text."""
        if not self.by_blocks or any(ending in text for ending in self._prompt_endings):
            return
        if prompt := self.unmet_prompt(chat):
            raise UserError(
                f"the chat template always asks for an answer with {prompt!r}, and this answer does not continue from "
                "there, so the model would later get a prompt that it was not trained on. Begin the answer with its "
                "reasoning in <think> tags, or use another --chat-template."
            )

    @functools.cached_property
    def _prompt_endings(self) -> set[str]:
        """Return the texts that the template adds to ask for an answer: by default, with thinking, and without it."""
        endings = set()
        question = _PROBE["messages"][:1]
        for options in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            chat = {"messages": question, "chat_template_kwargs": options}
            with contextlib.suppress(UserError):
                without = self.template.render(chat)
                prompt = self.template.render(chat, generation_prompt=True)
                endings.add(prompt[len(os.path.commonprefix([without, prompt])) :].strip())
        return endings

    def mask(self, chat: Chat) -> Masked:
        errors = []
        for spelling in _spellings_of_calls(chat):
            try:
                return self._mask(spelling)
            except UserError as error:
                errors.append(error)
        # An error about the text that the template printed tells the user more than the template's own error.
        about_the_text = [error for error in errors if not isinstance(error, templates.Refusal)]
        raise (about_the_text or errors)[0]

    def _mask(self, chat: Chat) -> Masked:
        if self.by_blocks:
            text, spans = self.template.render_with_blocks(chat)
        else:
            text = self.template.render(chat)
            spans = self._spans_by_prompts(chat, text)
        unused = survival.check(chat, text, spans, self.template)

        turns = [message for message in chat["messages"] if message["role"] == "assistant"]
        if not all(map(has_loss, turns)):
            if len(spans) != len(turns):
                raise UserError("the chat template joins the assistant's turns, so they cannot have different weights.")
            spans = [span for span, turn in zip(spans, turns, strict=True) if has_loss(turn)]
        if not spans:
            raise UserError("the chat template marks no part of it as the assistant's.")
        if not self.by_blocks:
            text, spans = self._ending_at_a_stop(text, spans)
        return Masked(text, spans, unused)

    def _ending_at_a_stop(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Cut the text after its last answer, and make sure that this answer ends in a stop token."""
        start, end = spans[-1]
        text = text[:end]
        if not any(stop.end() == end for stop in self.template.stop_token.finditer(text, max(start, end - 100))):
            text += self.template.tokenizer.eos_token
        return text, [*spans[:-1], (start, len(text))]

    def _spans_by_prompts(self, chat: Chat, text: str) -> list[Span]:
        """Return the span of each assistant's turn, from the end of its generation prompt through its stop token."""
        messages = chat["messages"]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        opening = messages[: turns[0]]
        first_start = self._end_of_prompt(chat, turns[0], text)
        starts = [first_start]
        for previous, turn in itertools.pairwise(turns):
            # Rendering all the messages before each turn would take quadratic time. So first try only the last exchange.
            step = ""
            if opening:
                prompt = self.template.render(chat, opening + messages[previous:turn], generation_prompt=True)
                step = prompt[first_start:]
            if step and text.startswith(step, starts[-1]):
                starts.append(starts[-1] + len(step))
            else:
                starts.append(self._end_of_prompt(chat, turn, text))

        spans = []
        for turn, start, limit in zip(turns, starts, [*starts[1:], len(text)], strict=True):
            length = self._length_of_turn(chat, opening, first_start, messages[turn], text[start:limit])
            spans.append((start, start + length))
        return spans

    def _end_of_prompt(self, chat: Chat, turn: int, text: str) -> int:
        """Return the position in `text` at which the generation prompt for this turn ends."""
        messages = chat["messages"]
        if turn == 0:  # no prompt comes before a greeting
            return max(0, text.find(messages[0].get("content", "").strip()))
        prompt = self.template.render(chat, messages[:turn], generation_prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        same = len(os.path.commonprefix([prompt, text]))
        raise UserError(
            f"under this chat template, message {turn + 1} does not start where the generation prompt ends "
            f"(the prompt has {prompt[same : same + 30]!r} where the conversation has {text[same : same + 30]!r}), "
            "and TRL has no training version of it: use another --chat-template."
        )

    def _length_of_turn(self, chat: Chat, opening: list[Message], first_start: int, turn: Message, rest: str) -> int:
        """Return the number of characters that the model writes in a turn. `rest` runs from this turn to the next."""
        stop_token = self.template.stop_token
        words = survival.Search(rest)
        for piece in survival.split_reasoning(turn):
            words.finds(piece)
        end = words.position
        if "tool_calls" not in turn and (stop := _stop_at(stop_token, rest, end)):
            return stop

        # Something else stands before the stop token, or there is none. See what the template prints for the turn alone.
        alone = self.template.render(chat, [*opening, turn])[first_start:]
        own = len(os.path.commonprefix([alone, rest]).rstrip())
        stops = [stop.end() for stop in stop_token.finditer(rest, end, own)]
        if stops:
            return stops[-1] if "tool_calls" in turn else stops[0]
        end = max(end, own)
        return _stop_at(stop_token, rest, end) or end  # some models stop by writing the next speaker's token


def _stop_at(stop_token: re.Pattern[str], text: str, position: int) -> int | None:
    """Return the end of the next stop token, if there is only white space between `position` and that token."""
    space = _SPACE.match(text, position)
    stop = stop_token.match(text, space.end() if space else position)
    return stop.end() if stop else None


def _spellings_of_calls(chat: Chat) -> Iterator[Chat]:
    """Yield the chat as it is, and then with its tool calls in each of the forms that other templates want."""
    yield chat
    if not any("tool_calls" in message for message in chat["messages"]):
        return
    for content, as_json in [("", False), (None, False), (None, True), ("", True)]:
        yield chat | {"messages": [_respelt(message, content, as_json) for message in chat["messages"]]}


def _respelt(message: Message, content: str | None, as_json: bool) -> Message:
    """Return the message with this `content` in place of an empty one, and if asked with its arguments as JSON text."""
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    message = dict(message)
    if not message.get("content"):
        message.pop("content", None)
        if content is not None:
            message["content"] = content
    if as_json:
        message["tool_calls"] = [_with_arguments_as_json(call) for call in message["tool_calls"]]
    return message


def _with_arguments_as_json(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
