"""Turn one row, in any of the common formats of fine-tuning data, into an example in TRL's format."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data import arrow_nulls, messages
from labkit.finetune.data.messages import Message, is_empty
from labkit.finetune.data.tables import column_name

Chat = dict[str, Any]  # it has messages, and may have tools and chat_template_kwargs
Example = Chat | str

# For each format, the sets of columns that identify it. They are tried in this order.
_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",), ("conversation",)],
    "sharegpt": [("conversations",)],
    "alpaca": [("instruction", "output"), ("instruction", "response")],
    "prompt_completion": [("prompt", "completion"), ("prompt", "response"), ("input", "output")],
    "question_answer": [("question", "answer")],
    "text": [("text",)],
}
_CHOICES = [(format, columns) for format, choices in _FORMATS.items() for columns in choices]
KNOWN_COLUMNS = {name for _, columns in _CHOICES for name in columns}
NAMEABLE_COLUMNS = ("prompt", "completion", "messages", "text")  # users may say which of theirs these are
# `apply_chat_template` takes these arguments for itself, and passes only other names on to the template.
_NOT_FOR_THE_TEMPLATE = frozenset(
    [
        "conversation",
        "conversations",
        "messages",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
        "sanitize_control_tokens",
        "self",
    ]
)


_VERDICT_COLUMNS = ("label", "kto_tag", "is_desirable", "desirable")  # in KTO's data, they say if an answer is good


class OtherKindOfData(UserError):
    """The row is valid, but it is not an example for supervised fine-tuning. The other rows are likely the same."""


def tidy(text: str) -> str:
    """Remove the differences that editors make: white space at the ends, line endings, and Unicode's normal form."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip().encode(errors="replace").decode())


@dataclass(frozen=True)
class Reader:
    columns: dict[str, str] = field(default_factory=dict)  # our name for a column: the user's
    ignored: frozenset[str] = frozenset()  # columns, and fields of messages

    def read(self, value: Any) -> tuple[str, Example, list[str]]:
        """Return the row's format, its example, and the names of the columns whose contents the example does not use."""
        row = {name: item for name, item in _as_row(value).items() if name not in self.ignored}
        if arrow_nulls.was_padded(row, tools=messages.parsed(row.get("tools") or row.get("functions"))):
            row = {name: arrow_nulls.without_nulls(item) for name, item in row.items()}
        if not self.columns:
            _require_no_preference_pair(row)
        format, names = self._named_columns(row) if self.columns else _recognise(row)
        values = {name: row.pop(name) for name in set(names)}  # whatever is read is taken out of `row`
        example: Example
        if format == "text":
            if messages.in_text(values[names[0]], names[0]):
                raise OtherKindOfData(f"{names[0]} holds a list of messages: pass --messages-column {names[0]}.")
            example = messages.text(values[names[0]], names[0])
        else:
            _require_no_bad_verdict(row)
            example = self._chat(format, [(name, values[name]) for name in names], row)
        return format, example, [name for name, item in row.items() if not is_empty(item)]

    def _named_columns(self, row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
        for theirs in self.columns.values():
            if theirs not in row:
                raise OtherKindOfData(f"there is no column {theirs}; there are {', '.join(row)[:200]}.")
        ours = [name for name in NAMEABLE_COLUMNS if name in self.columns]
        return "_".join(ours), tuple(self.columns[name] for name in ours)

    def _chat(self, format: str, columns: list[tuple[str, Any]], others: dict[str, Any]) -> Chat:
        """Build a chat from its named `columns`. Any of the `others` that it uses is removed from that dict."""
        if len(columns) == 1:
            column, value = columns[0]
            turns = messages.read_all(value, column, self.ignored)
        else:
            prompt, completion = columns
            turns = self._prompt(format, *prompt, others) + self._turns(*completion, "assistant")
        if turns[0]["role"] != "system" and (system := _take_text(others, "system")):
            turns.insert(0, {"role": "system", "content": system})

        if not any(message["role"] == "assistant" for message in turns):
            raise UserError("it has no assistant message, so there is nothing to learn.")
        if not any(map(messages.has_loss, turns)):
            raise UserError("no assistant message in it carries loss, so there is nothing to learn.")
        return {"messages": turns, **_for_the_template(format, others)}

    def _prompt(self, format: str, column: str, value: Any, others: dict[str, Any]) -> list[Message]:
        """Return the messages before the completion, with Alpaca's input and history in their places."""
        prompt = self._turns(column, value, "user")
        if format == "alpaca" and (extra := _take_text(others, "input", "context")):
            instruction = messages.text(prompt[-1].get("content"), "instruction").rstrip()
            prompt[-1]["content"] = f"{instruction}\n\n{extra}"
        for message in prompt:
            if message["role"] == "assistant":
                message["weight"] = 0  # as in TRL, only the completion is learned
        after_system = 1 if prompt[0]["role"] == "system" else 0
        return prompt[:after_system] + _history(others) + prompt[after_system:]

    def _turns(self, column: str, value: Any, role: str) -> list[Message]:
        """Return the messages of a prompt or a completion, which is either a list of messages or the text of one."""
        if isinstance(value, list):
            return messages.read_all(value, column, self.ignored)
        if written_out := messages.in_text(value, column):
            turns = messages.read_all(written_out, column, self.ignored)
            # An answer that is a whole dialogue in JSON is a text like any other: the model is to write that JSON.
            if role == "user" or turns[0]["role"] == "assistant":
                return turns
        return [{"role": role, "content": messages.text(value, column)}]


def _as_row(value: Any) -> dict[str, Any]:
    """Return the row under its columns' standard names. A bare list is a list of messages."""
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be an object with named fields, not {json.dumps(value)[:40]}.")
    row: dict[str, Any] = {}
    for key, item in value.items():
        name = column_name(key)
        if name in row and not is_empty(row[name]) and item != row[name]:
            name = f"{key} (a second column of that name)"  # nothing reads it, so it is reported as unused
        row[name] = item
    return row


def _require_no_preference_pair(row: dict[str, Any]) -> None:
    """Refuse a row with a chosen and a rejected answer, unless `messages` also holds a conversation to learn."""
    rejected = [name for name in row if re.fullmatch(r"rejected(_response|_messages)?", name) and _has_value(row, name)]
    chosen = [name for name in row if re.fullmatch(r"chosen(_response|_messages)?", name) and _has_value(row, name)]
    if not (rejected and chosen) or _ends_with_an_answer(row.get("messages")):
        return
    whole = messages.parsed(row[chosen[0]])
    if isinstance(whole, list) and len(whole) > 1:
        flags = f"--messages-column {chosen[0]}"
    else:
        prompts = [name for name in row if name in KNOWN_COLUMNS]
        flags = f"--prompt-column {prompts[0] if prompts else 'NAME'} --completion-column {chosen[0]}"
    raise OtherKindOfData(
        "this is preference data, with a chosen and a rejected answer. It is meant for preference tuning, as with TRL's "
        "DPOTrainer, which the lab on preference tuning teaches. It is not meant for supervised fine-tuning. "
        f"To train on the chosen answers alone, pass {flags}."
    )


def _ends_with_an_answer(turns: Any) -> bool:
    turns = messages.parsed(turns)
    if not turns or not isinstance(turns, list) or not isinstance(turns[-1], dict):
        return False
    return turns[-1].get("role") == "assistant"


def _require_no_bad_verdict(row: dict[str, Any]) -> None:
    for name in _VERDICT_COLUMNS:
        if name in row and str(row[name]).strip().lower() in ("false", "0", "0.0", "-1", "no", "bad", "undesirable"):
            raise UserError(
                f"its {name} is {str(row[name]).strip().lower()}, which marks a bad answer in KTO data, and fine-tuning "
                f"would teach the model that answer. If {name} means something else, pass --ignore-fields {name}."
            )


def _has_value(row: dict[str, Any], name: str) -> bool:
    """Return whether the column is filled. Unlike `is_empty`, this takes the text `[]` for a real answer."""
    value = row.get(name)
    return bool(value.strip()) if isinstance(value, str) else not is_empty(value)


def _recognise(row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    """Return the row's format and its columns. In a file that joins several formats, most columns are empty."""
    present = [(format, columns) for format, columns in _CHOICES if all(name in row for name in columns)]
    if not present:
        known = "; ".join(" + ".join(choices[0]) for choices in _FORMATS.values())
        raise OtherKindOfData(
            f"its columns ({', '.join(row)[:200]}) fit no known layout ({known}): "
            "name them with --prompt-column and --completion-column."
        )
    for format, columns in present:
        if format != "text" and all(_has_value(row, name) for name in columns):
            return format, columns
    # Alpaca files often repeat each row in a `text` column. One that lacks its answer is a bad row, and not plain text.
    for format, columns in present:
        if any(_has_value(row, name) for name in columns):
            return format, columns
    return present[0]


def _take_text(row: dict[str, Any], *names: str) -> str | None:
    """Remove the first of these columns that has a value, and return its text."""
    for name in names:
        if _has_value(row, name):
            return messages.text(row.pop(name), name)
    return None


def _history(row: dict[str, Any]) -> list[Message]:
    """Remove Alpaca's `history` from the row, and return its turns. Their answers carry loss too."""
    pairs = messages.parsed(row.pop("history", None))
    if is_empty(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("history must be a list of pairs, each an instruction and its answer.")
    turns = []
    for number, (question, answer) in enumerate(pairs, 1):
        turns.append({"role": "user", "content": messages.text(question, f"instruction {number} of history")})
        turns.append({"role": "assistant", "content": messages.text(answer, f"answer {number} of history")})
    return turns


def _for_the_template(format: str, row: dict[str, Any]) -> dict[str, Any]:
    """Remove the row's tools and template options, and return them under TRL's names."""
    found: dict[str, Any] = {}
    for column in ("tools", "functions"):  # the second is OpenAI's older name
        if "tools" not in found and not is_empty(messages.parsed(row.get(column))):
            is_bare = column == "functions" or format == "sharegpt"
            found["tools"] = messages.read_tools(row.pop(column), column, wrap=is_bare)
    if not is_empty(options := messages.parsed(row.pop("chat_template_kwargs", None))):
        if not isinstance(options, dict):
            raise UserError("chat_template_kwargs must be an object.")
        if refused := _NOT_FOR_THE_TEMPLATE & options.keys():
            raise UserError(f"chat_template_kwargs may not set {min(refused)}.")
        found["chat_template_kwargs"] = {name: value for name, value in options.items() if value is not None}
    return found
