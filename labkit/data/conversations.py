"""Turn the common formats of fine-tuning data into one: conversations, or plain text."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.data import builtin, tables
from labkit.data.builtin import Conversation
from labkit.errors import UserError

Example = Conversation | str

# format: the sets of columns that mark it, tried in this order
_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",), ("conversation",)],
    "sharegpt": [("conversations",)],
    "alpaca": [("instruction", "output"), ("instruction", "response")],
    "prompt_completion": [("prompt", "completion"), ("prompt", "response"), ("input", "output")],
    "question_answer": [("question", "answer")],
    "text": [("text",)],
}
NAMEABLE_COLUMNS = ("prompt", "completion", "messages", "text")  # users may say which of theirs these are
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN = {name for choices in _FORMATS.values() for columns in choices for name in columns}


@dataclass
class Data:
    format: str
    examples: list[Example]

    @functools.cached_property
    def sha256(self) -> str:
        """Equal for the same content, in any format or kind of file."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(json.dumps(example, sort_keys=True).encode() + b"\n")
        return digest.hexdigest()


def load(
    source: str | None, *, max_examples: int | None = None, split: str = "train", columns: dict[str, str] | None = None
) -> Data:
    """The built-in task for None, else a file or a Hub id. `columns` maps our names to the user's."""
    if source is None or (source == "builtin" and not Path(source).exists()):
        return Data("messages", list(builtin.training_examples(max_examples)))
    columns = {ours: tables.column_name(theirs) for ours, theirs in (columns or {}).items()}
    if columns and set(columns) not in ({"prompt", "completion"}, {"messages"}, {"text"}):
        raise UserError("Name the prompt and completion columns together, or only the messages or the text column.")
    if _is_hub_id(source):
        records = tables.from_hub(source, split)
    else:
        records = tables.read(Path(source).expanduser(), set(columns.values()) or _KNOWN)
    return normalise(itertools.islice(records, max_examples), source, columns)


def _is_hub_id(source: str) -> bool:
    path = Path(source).expanduser()
    if path.exists() or path.suffix.lower() in tables.SUFFIXES:
        return False
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def normalise(records: Iterable[tables.Record], source: str, columns: dict[str, str]) -> Data:
    data = Data("", [])
    for place, value in records:
        try:
            row = _as_row(value)
            if columns:
                row = _pick_columns(row, columns)
            format, its_columns = _recognise(row)
            data.format = data.format or format
            data.examples.append(_example(format, its_columns, row))
        except UserError as error:
            raise UserError(f"{source}, {place}: {error}") from None
    if not data.examples:
        raise UserError(f"{source} holds no rows.")
    return data


def _pick_columns(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    picked = {"system": row.get("system")}
    for ours, theirs in columns.items():
        if theirs not in row:
            raise UserError(f"there is no column {theirs}; there are {', '.join(row)[:200]}.")
        picked[ours] = row[theirs]
    return picked


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be an object with named fields, not {json.dumps(value)[:40]}.")
    return {tables.column_name(key): item for key, item in value.items()}


def _recognise(row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    for format, choices in _FORMATS.items():
        for columns in choices:
            if all(column in row for column in columns):
                return format, columns
    known = "; ".join(" + ".join(choices[0]) for choices in _FORMATS.values())
    raise UserError(
        f"its columns ({', '.join(row)[:200]}) fit no known layout ({known}): name them with --prompt-column and --completion-column."
    )


def _example(format: str, columns: tuple[str, ...], row: dict[str, Any]) -> Example:
    if format == "text":
        return _text(row[columns[0]], columns[0])
    if len(columns) == 1:
        chat = _messages(row[columns[0]], columns[0])
    else:
        prompt = _turns(row, columns[0], "user")
        reply = _turns(row, columns[1], "assistant")
        extra = row.get("input") or row.get("context")
        if format == "alpaca" and extra and str(extra).strip():
            prompt[-1]["content"] += "\n\n" + _text(extra, "input")
        chat = prompt + reply
    if str(row.get("system") or "").strip() and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    if not any(message["role"] == "assistant" for message in chat):
        raise UserError("it has no assistant message, so there is nothing to learn.")
    return chat


def _turns(row: dict[str, Any], column: str, role: str) -> Conversation:
    """A prompt or a completion is either a list of messages, or the text of one."""
    if isinstance(row[column], list):
        return _messages(row[column], column)
    return [{"role": role, "content": _text(row[column], column)}]


def _messages(value: Any, column: str) -> Conversation:
    if isinstance(value, str):  # a CSV cell holds the list as JSON
        with contextlib.suppress(ValueError):
            value = json.loads(value, strict=False)
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{column} must be a list of messages, each with a role and content.")
    chat = []
    for number, item in enumerate(map(_as_row, value), 1):
        role = str(item.get("role") or item.get("from")).strip().lower()
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant", "tool"):
            raise UserError(f"message {number} has the role {role!r}, not system, user, assistant or tool.")
        if item.get("tool_calls"):
            raise UserError(f"message {number} has tool_calls, which are not supported: write them as text.")
        content = item.get("content", item.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if role != "system" or content:
            chat.append({"role": role, "content": _text(content, f"message {number}")})
    if not chat:
        raise UserError(f"{column} is empty.")
    return chat


def _text(value: Any, what: str) -> str:
    if isinstance(value, dict | list):
        raise UserError(f"{what} must be text, not a {type(value).__name__}.")
    text = "" if value is None else str(value).replace("\r\n", "\n").strip()
    if not text:
        raise UserError(f"{what} is empty.")
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
