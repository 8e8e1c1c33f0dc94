"""Turn the common layouts of fine-tuning data into one: conversations, or plain text."""

from __future__ import annotations

import argparse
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

from labkit.errors import UserError
from labkit.training import orders, tables
from labkit.training.orders import Conversation

Example = Conversation | str

# format: the sets of columns that mark it, tried in this order
_LAYOUTS: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",), ("conversation",)],
    "sharegpt": [("conversations",)],
    "alpaca": [("instruction", "output"), ("instruction", "response")],
    "prompt_completion": [("prompt", "completion"), ("prompt", "response"), ("input", "output")],
    "question_answer": [("question", "answer")],
    "text": [("text",)],
}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN = {name for choices in _LAYOUTS.values() for columns in choices for name in columns}


@dataclass
class Data:
    format: str
    examples: list[Example]

    @functools.cached_property
    def sha256(self) -> str:
        """Equal for the same content, in any layout or kind of file."""
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(json.dumps(example, sort_keys=True).encode() + b"\n")
        return digest.hexdigest()


def from_options(options: argparse.Namespace) -> Data:
    columns = {
        name: given
        for name in ("prompt", "completion", "messages", "text")
        if (given := getattr(options, f"{name}_column"))
    }
    return load(options.dataset, max_examples=options.max_examples, split=options.split, columns=columns)


def load(
    source: str | None, *, max_examples: int | None = None, split: str = "train", columns: dict[str, str] | None = None
) -> Data:
    """The built-in task for None, else a file or a Hub id. `columns` maps our names to the user's."""
    if source is None or (source == "builtin" and not Path(source).exists()):
        return Data("messages", list(orders.training(max_examples)))
    path, columns = (
        Path(source).expanduser(),
        {ours: tables.column_name(theirs) for ours, theirs in (columns or {}).items()},
    )
    if columns and set(columns) not in ({"prompt", "completion"}, {"messages"}, {"text"}):
        raise UserError("Name the prompt and completion columns together, or only the messages or the text column.")
    if (
        not path.exists()
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        and path.suffix.lower() not in tables.SUFFIXES
    ):
        rows = tables.from_hub(source, split)
    else:
        rows = tables.read(path, set(columns.values()) or _KNOWN)
    return normalise(itertools.islice(rows, max_examples), source, columns)


def normalise(rows: Iterable[tables.Row], source: str, chosen: dict[str, str]) -> Data:
    data = Data("", [])
    for place, value in rows:
        try:
            row = _as_row(value)
            if absent := [name for name in chosen.values() if name not in row]:
                raise UserError(f"there is no column {absent[0]}; there are {', '.join(row)[:200]}.")
            row = (
                {ours: row[theirs] for ours, theirs in chosen.items()} | {"system": row.get("system")}
                if chosen
                else row
            )
            format, columns = _layout(row)
            data.format = data.format or format
            data.examples.append(_example(format, columns, row))
        except UserError as error:
            raise UserError(f"{source}, {place}: {error}") from None
    if not data.examples:
        raise UserError(f"{source} holds no rows.")
    return data


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"a row must be an object with named fields, not {json.dumps(value)[:40]}.")
    return {tables.column_name(key): item for key, item in value.items()}


def _layout(row: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
    for format, choices in _LAYOUTS.items():
        for columns in choices:
            if all(column in row for column in columns):
                return format, columns
    known = "; ".join(" + ".join(choices[0]) for choices in _LAYOUTS.values())
    raise UserError(
        f"its columns ({', '.join(row)[:200]}) fit no known layout ({known}): name them with --prompt-column and --completion-column."
    )


def _example(format: str, columns: tuple[str, ...], row: dict[str, Any]) -> Example:
    if format == "text":
        return _text(row[columns[0]], columns[0])
    if len(columns) == 1:
        chat = _messages(row[columns[0]], columns[0])
    else:
        prompt, reply = (
            _messages(row[column], column)
            if isinstance(row[column], list)
            else [{"role": role, "content": _text(row[column], column)}]
            for column, role in zip(columns, ("user", "assistant"), strict=True)
        )
        extra = row.get("input") or row.get("context")
        if format == "alpaca" and extra and str(extra).strip():
            prompt[-1]["content"] += "\n\n" + _text(extra, "input")
        chat = prompt + reply
    if str(row.get("system") or "").strip() and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": _text(row["system"], "system")})
    if not any(message["role"] == "assistant" for message in chat):
        raise UserError("it has no assistant message, so there is nothing to learn.")
    return chat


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
