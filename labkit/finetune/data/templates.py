"""Apply a chat template for training: get a conversation's text, and the parts that the model must write."""

from __future__ import annotations

import copy
import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from labkit import files
from labkit.errors import UserError
from labkit.finetune.data.formats import Chat
from labkit.finetune.data.messages import Message

Span = tuple[int, int]  # of characters, from the first to just past the last

# For base models, which come without a chat template.
PLAIN = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m['role'] | capitalize }}:\n{{ m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' else '' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The messages end to end, which is how TRL joins a prompt and a completion that are plain text.
_NONE = (
    "{% for m in messages %}{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] }}{{ '' if m['content'].endswith(eos_token) else eos_token }}{% endgeneration %}"
    "{% else %}{{ m['content'] }}{% endif %}{% endfor %}"
)
LIMIT = 1_000_000  # bytes of a template's file

# transformers can say where a template's `generation` blocks lie, but only as tokens, and in time that grows with the
# square of a chat's length. So we have each block print these two characters, which Unicode reserves for such uses.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_BLOCK_START = re.compile(r"\{%(-?)\s*generation\s*(-?)%\}")
_BLOCK_END = re.compile(r"\{%(-?)\s*endgeneration\s*(-?)%\}")


class Refusal(UserError):
    """The template itself has raised an error."""


def replace(tokenizer: Any, choice: str) -> None:
    """Give the tokenizer the template that `--chat-template` names: a file, a model's folder, plain or none."""
    path = Path(choice).expanduser()
    if choice == "plain" and not path.exists():
        tokenizer.chat_template = PLAIN
    elif choice == "none" and not path.exists():
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{ bos_token }}" + _NONE if adds_bos else _NONE
    else:
        tokenizer.chat_template = _read(path)


def _read(path: Path) -> str:
    if path.is_dir():
        jinja = path / "chat_template.jinja"
        path = jinja if jinja.exists() else path / "tokenizer_config.json"
    source = files.read_text(path, 10 * LIMIT if path.suffix == ".json" else LIMIT).replace("\r\n", "\n")
    if path.suffix.lower() == ".json":
        try:
            source = json.loads(source)["chat_template"]
        except (ValueError, KeyError, TypeError):
            source = ""
    if not isinstance(source, str) or "messages" not in source:
        raise UserError(f"{path} holds no chat template. A chat template is Jinja text that prints `messages`.")
    return source


@functools.cache
def _shipped_by_trl() -> frozenset[str]:
    """Return the templates that TRL knows. They are read as files, because importing TRL takes seconds."""
    spec = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        return frozenset()
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja")
    return frozenset(path.read_text("utf-8").strip() for path in paths)


def _training_version(tokenizer: Any, source: str) -> str | None:
    """Return TRL's version of a template, which marks what the assistant writes and keeps its reasoning, or None."""
    if source.strip() not in _shipped_by_trl():
        return None
    from trl.chat_template_utils import get_training_chat_template

    holder = copy.copy(tokenizer)
    holder.chat_template = source
    try:
        return get_training_chat_template(holder, require_prefix_preservation=False) or source
    except ValueError:  # it has none for this template
        return None


class Template:
    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        """Take the tokenizer's template, or the one called `name` if it has several."""
        self.tokenizer = tokenizer
        own = tokenizer.get_chat_template(name)
        from_trl = _training_version(tokenizer, own)
        self.is_from_trl = from_trl is not None
        self.source = from_trl or own
        self.has_blocks = _BLOCK_START.search(self.source) is not None
        # `with` keeps variables inside the block, and the empty `if` trims white space, as the block's own tag does.
        marked = _BLOCK_START.sub(rf"{{%\1 with %}}{_OPEN}{{% if true %}}{{% endif \2%}}", self.source)
        self._marked = _BLOCK_END.sub(rf"{{%\1 if true %}}{_CLOSE}{{% endif %}}{{% endwith \2%}}", marked)
        self.words = frozenset(re.findall(r"\w+", self.source))  # they include every field that the template reads

        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special | {tokenizer.eos_token}, key=len, reverse=True)
        self.stop_token = re.compile("|".join(map(re.escape, longest_first)))

    def render(self, chat: Chat, messages: list[Message] | None = None, *, generation_prompt: bool = False) -> str:
        """Return the chat's text. If `messages` are given, they replace the chat's own, and its tools stay."""
        return self._apply(self.source, chat, messages or chat["messages"], generation_prompt)

    def render_with_blocks(self, chat: Chat) -> tuple[str, list[Span]]:
        """Return the chat's text and the spans of its `generation` blocks. Blocks that touch count as one."""
        marked = self._apply(self._marked, chat, chat["messages"], False)
        marks = re.findall(f"[{_OPEN}{_CLOSE}]", marked)
        if marks != [_OPEN, _CLOSE] * (len(marks) // 2):
            raise UserError("it holds the characters U+FDD0 or U+FDD1, which are not text.")
        pieces = re.split(f"[{_OPEN}{_CLOSE}]", marked)  # outside a block, inside one, and so on
        spans: list[Span] = []
        end = 0
        for number, piece in enumerate(pieces):
            start = end
            end += len(piece)
            if number % 2 == 1 and piece:
                if spans and spans[-1][1] == start:
                    start = spans.pop()[0]
                spans.append((start, end))
        return "".join(pieces), spans

    def _apply(self, source: str, chat: Chat, messages: list[Message], generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=chat.get("tools"),
                chat_template=source,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **chat.get("chat_template_kwargs", {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"the chat template refuses it ({str(error)[:200]}).") from None
