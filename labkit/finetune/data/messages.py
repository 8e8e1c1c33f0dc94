"""Read messages, tool calls and tool schemas as OpenAI, TRL and ShareGPT write them, and spell them as TRL does."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data.tables import column_name

# A message has a role and content. It may have reasoning_content, tool_calls, weight, and fields that we do not know.
Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_FIELDS = ("weight", "train", "training")  # OpenAI's name, and Axolotl's
_MESSAGE_KEYS = "role|from|content|value|tool_calls"
_OPENS_MESSAGES = re.compile(rf'\s*\[?\s*\{{\s*"({_MESSAGE_KEYS})"\s*:')
_OPENS_IN_PYTHON = re.compile(rf"\s*\[\s*\{{\s*'({_MESSAGE_KEYS}|type|function|name)'\s*:")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt)["']""")
_IN_PYTHON = (
    "is in Python's notation, with single quotes, and not in JSON. pandas writes lists into a CSV file in that way: "
    'save the table with `to_json(orient="records", lines=True)` instead.'
)


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing. pandas writes an empty cell as NaN, and a CSV file an empty list as `[]`."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def has_loss(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def parsed(value: Any) -> Any:
    """Decode the value if it is JSON text, as in a CSV cell or in OpenAI's arguments. Otherwise return it as it is."""
    if isinstance(value, str):
        try:
            return json.loads(value, strict=False)
        except (ValueError, RecursionError):
            pass
    return value


def text(value: Any, what: str) -> str:
    """Return the value as text that is not blank. `what` names the value in an error."""
    if isinstance(value, dict | list):
        raise UserError(f"{what} must be text, not a {type(value).__name__}.")
    if not isinstance(value, str):
        value = "" if is_empty(value) else str(value)
    if not value or value.isspace():
        raise UserError(f"{what} is empty.")
    return value


def in_text(value: Any, what: str) -> list[dict[str, Any]] | None:
    """Return the messages that a text spells out in JSON, as a CSV cell must, or None for any other text."""
    if not isinstance(value, str) or not (_OPENS_MESSAGES.match(value) or _OPENS_IN_PYTHON.match(value)):
        return None
    if not _NAMES_A_ROLE.search(value):
        return None
    found = parsed(value)
    if _OPENS_IN_PYTHON.match(value):
        raise UserError(f"{what} {_IN_PYTHON}")
    if isinstance(found, str):
        raise UserError(f"{what} starts as a list of messages, but is not valid JSON: it may have been cut short.")
    items = found if isinstance(found, list) else [found]
    for item in items:
        has_role = isinstance(item, dict) and item.keys() & {"role", "from"}
        if not (has_role and item.keys() & {"content", "value", "tool_calls"}):
            return None
    return items


def objects(value: Any, what: str, wanted: str) -> list[dict[str, Any]]:
    """Return the value as a list of JSON objects. `what` and `wanted` are the words for an error."""
    value = parsed(value)
    if isinstance(value, str) and _OPENS_IN_PYTHON.match(value):
        raise UserError(f"{what} {_IN_PYTHON}")
    if isinstance(value, list):
        items = [parsed(item) for item in value]
        if items and all(isinstance(item, dict) for item in items):
            return items
    raise UserError(f"{what} must be a list of {wanted}.")


def read_all(value: Any, column: str, ignored: frozenset[str]) -> list[Message]:
    """Return a column's messages in TRL's form, without the `ignored` fields."""
    chat = []
    for number, item in enumerate(objects(value, column, "messages, each with a role and content"), 1):
        fields = {column_name(key): field for key, field in item.items() if field is not None}
        fields = {name: field for name, field in fields.items() if name not in ignored}
        if message := _message(fields, f"message {number}"):
            chat.append(message)
    if not chat:
        raise UserError(f"{column} is empty.")
    return chat


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove the first of these fields that has a value, and return it. A field with a different value stays, unused."""
    value = next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)
    for name in names:
        if fields.get(name) in (value, "", []):
            fields.pop(name, None)
    return value


def _message(fields: dict[str, Any], what: str) -> Message | None:
    """Return one message in TRL's form, or None for an empty system message."""
    role = str(_take(fields, "role", "from")).strip().lower()
    if role == "function_call":  # ShareGPT gives a call a role of its own
        role = "assistant"
        fields["tool_calls"] = _take(fields, "content", "value")
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant", "tool"):
        raise UserError(f"{what} has the role {role!r}, not system, user, assistant or tool.")

    message: Message = {"role": role}
    has_content_field = "content" in fields or "value" in fields
    content = _take(fields, "content", "value")
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif _is_parts(content):
        content = _join_parts(content, fields, what)
    if role == "assistant":
        message |= _assistant_fields(fields, what)

    is_blank = content is None or (isinstance(content, str) and not content.strip())
    if not is_blank:
        message["content"] = text(content, what)
    elif role == "system":
        return None
    elif "tool_calls" in message:
        if has_content_field:  # some templates tell an empty text from none
            message["content"] = content or ""
    elif role == "tool" or message.get("weight") == 0:
        message["content"] = ""
    else:
        raise UserError(f"{what} is empty.")
    if role != "assistant":
        fields = {name: value for name, value in fields.items() if name not in WEIGHT_FIELDS or value}
    return message | {name: value for name, value in fields.items() if name not in message and not is_empty(value)}


def _is_parts(content: Any) -> bool:
    """Return whether the content is a list of parts, such as {"type": "text", "text": ...}."""
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and ("type" in part or "text" in part) for part in content)


def _join_parts(parts: list[dict[str, Any]], fields: dict[str, Any], what: str) -> str:
    """Return the text of a list of parts. A part that holds reasoning goes into `fields` instead."""
    texts = []
    for part in parts:
        if part.get("type") in REASONING_FIELDS:
            thought = part.get(part["type"]) or part.get("text") or ""
            fields["reasoning_content"] = f"{fields.get('reasoning_content', '')}{thought}"
        elif part.get("text") is not None:
            texts.append(str(part["text"]))
        else:
            raise UserError(
                f"{what} holds a part of type {str(part.get('type'))[:40]}, and labkit trains on text alone."
            )
    return "".join(texts)


def _assistant_fields(fields: dict[str, Any], what: str) -> Message:
    """Remove the reasoning, the tool calls and the weight from `fields`, and return them under TRL's names."""
    found: Message = {}
    if not is_empty(reasoning := _take(fields, *REASONING_FIELDS)):
        found["reasoning_content"] = text(reasoning, f"the reasoning of {what}")
    if not is_empty(calls := parsed(_take(fields, "tool_calls", "function_call"))):
        calls = [calls] if isinstance(calls, dict) else objects(calls, f"tool_calls of {what}", "calls")
        found["tool_calls"] = [_tool_call(call, what) for call in calls]
    weight = parsed(_take(fields, *WEIGHT_FIELDS))
    if not is_empty(weight) and weight not in (0, 1):
        raise UserError(f"{what} has the weight {str(weight)[:20]}, and a weight must be 0 or 1.")
    if weight == 0:
        found["weight"] = 0
    return found


def _tool_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    if "function" not in call:
        bare = call
        call = {"function": bare}
        if "id" in bare:
            call["id"] = bare["id"]
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"a tool call in {what} has no name.")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_empty(arguments) else parsed(arguments)
    if not isinstance(arguments, dict):
        raise UserError(f"the arguments of {function['name'][:40]} in {what} are not a JSON object.")
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any, column: str, *, wrap: bool) -> list[dict[str, Any]]:
    """Return the tools' schemas. With `wrap`, a function's bare schema is put in the object that templates expect."""
    schemas = objects(value, column, "JSON schemas")
    if not wrap:
        return schemas
    return [schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas]
