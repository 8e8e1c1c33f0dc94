"""Turn one row, in any of the common formats of fine-tuning data, into an example in TRL's own."""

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

Chat = dict[str, Any]  # messages; and tools and chat_template_kwargs, where it has them
Example = Chat | str

# format: the sets of columns that mark it, tried in this order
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
# `apply_chat_template` would obey these itself, where it hands any other name to the template.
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
    """A row that is whole, but is no example for supervised fine-tuning. The rows after it are likely the same."""


def tidy(text: str) -> str:
    """Without what editors and operating systems change: white space at the ends, line endings, and Unicode's form."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip().encode(errors="replace").decode())


@dataclass(frozen=True)
class Reader:
    columns: dict[str, str] = field(default_factory=dict)  # our name for a column: the user's
    ignored: frozenset[str] = frozenset()  # columns, and fields of messages

    def read(self, value: Any) -> tuple[str, Example, list[str]]:
        """The row's format, its example, and the columns that hold something which the example does not."""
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
        if len(columns) == 1:
            column, value = columns[0]
            turns = messages.read_all(value, column, self.ignored)
        else:
            prompt = self._turns(*columns[0], "user")
            if format == "alpaca" and (extra := _take(others, "input", "context")):
                instruction = messages.text(prompt[-1].get("content"), "instruction").rstrip()
                prompt[-1]["content"] = f"{instruction}\n\n{messages.text(extra[1], extra[0])}"
            for message in prompt:
                if message["role"] == "assistant":
                    message["weight"] = 0  # as in TRL, only the completion is learned
            first = 1 if prompt[0]["role"] == "system" else 0
            prompt[first:first] = _history(others)
            turns = prompt + self._turns(*columns[1], "assistant")
        if turns[0]["role"] != "system" and (system := _take(others, "system")):
            turns.insert(0, {"role": "system", "content": messages.text(system[1], "system")})

        if not any(message["role"] == "assistant" for message in turns):
            raise UserError("it has no assistant message, so there is nothing to learn.")
        if not any(map(messages.has_loss, turns)):
            raise UserError("no assistant message in it carries loss, so there is nothing to learn.")
        return {"messages": turns, **_for_the_template(format, others)}

    def _turns(self, column: str, value: Any, role: str) -> list[Message]:
        """A prompt or a completion is either a list of messages, or the text of one."""
        if isinstance(value, list):
            return messages.read_all(value, column, self.ignored)
        if written_out := messages.in_text(value, column):
            turns = messages.read_all(written_out, column, self.ignored)
            # An answer that is a whole dialogue in JSON is a text like any other: the model is to write that JSON.
            if role == "user" or turns[0]["role"] == "assistant":
                return turns
        return [{"role": role, "content": messages.text(value, column)}]


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be an object with named fields, not {json.dumps(value)[:40]}.")
    row: dict[str, Any] = {}
    for key, item in value.items():
        name = column_name(key)
        if name in row and not is_empty(row[name]) and item != row[name]:
            name = f"{key} (a second column of that name)"  # which nothing reads, so it is named as unused
        row[name] = item
    return row


def _require_no_preference_pair(row: dict[str, Any]) -> None:
    """Some sets also hold the chosen conversation under `messages`, for fine-tuning. Those rows are read."""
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
        f"DPOTrainer, and not for supervised fine-tuning. To train on the chosen answers alone, pass {flags}."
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
    """In a column of text, `[]` is an answer like any other."""
    value = row.get(name)
    return bool(value.strip()) if isinstance(value, str) else not is_empty(value)


def _recognise(row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    """A file that joins several formats has all their columns in every row, and most of them empty."""
    present = [(format, columns) for format, columns in _CHOICES if all(name in row for name in columns)]
    if not present:
        known = "; ".join(" + ".join(choices[0]) for choices in _FORMATS.values())
        raise OtherKindOfData(
            f"its columns ({', '.join(row)[:200]}) fit no known layout ({known}): name them with --prompt-column and --completion-column."
        )
    for format, columns in present:
        if format != "text" and all(_has_value(row, name) for name in columns):
            return format, columns
    # Alpaca files often repeat each row in a `text` column. One that lacks its answer is a bad row, and not plain text.
    for format, columns in present:
        if any(_has_value(row, name) for name in columns):
            return format, columns
    return present[0]


def _take(row: dict[str, Any], *names: str) -> tuple[str, Any] | None:
    """Remove the first of these columns that has a value, and return its name and value."""
    for name in names:
        if _has_value(row, name):
            return name, row.pop(name)
    return None


def _history(row: dict[str, Any]) -> list[Message]:
    """Alpaca's earlier turns, which carry loss as the last one does."""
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
