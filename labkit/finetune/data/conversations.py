"""Read a data set into examples, and keep count of what was skipped or left unused."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.errors import UserError
from labkit.finetune.data import builtin, formats, json_rows, messages, progress, tables
from labkit.finetune.data.formats import Example, Reader

NAMED_BAD_ROWS = 20  # the others are only counted
MOST_LONG_TOKENS = 2**18
_HASHED_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "weight")


@dataclass
class Data:
    """The examples of one data set, and a record of what was skipped or left unused."""

    source: str
    skip_bad_rows: bool = False
    format: str = ""
    # Each example is kept as JSON: as Python's objects, it would take several times the memory.
    records: list[bytes] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # such as "line 3"
    unused: Counter[str] = field(default_factory=Counter)  # for each field, the number of rows that do not use it
    skipped: int = 0
    bad_rows: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        return json.loads(self.records[index])

    def add(self, place: str, example: Example) -> None:
        try:
            record = json.dumps(example, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UserError(
                f"it holds {half}, which is only half of a character. An emoji may have been cut in two."
            ) from None
        if len(record) > json_rows.ROW_LIMIT:
            raise UserError(json_rows.TOO_LONG)
        self.records.append(record)
        self.places.append(place)

    def reject(self, place: str, error: UserError) -> None:
        """Count a bad row under --skip-bad-rows, and otherwise refuse the whole data set."""
        if isinstance(error, formats.OtherKindOfData) and not self.records and not self.skip_bad_rows:
            raise UserError(f"{self.source}, {place}: {error}") from None  # skipping would leave out every row
        if not self.skip_bad_rows:
            raise UserError(f"{self.source}, {place}: {error} (--skip-bad-rows leaves such rows out.)") from None
        self.skipped += 1
        if len(self.bad_rows) < NAMED_BAD_ROWS:
            self.bad_rows.append(f"{place}: {error}")

    def refuse_as_empty(self) -> UserError:
        if self.bad_rows:
            return UserError(f"Every row of {self.source} is bad. The first is at {self.bad_rows[0]}")
        return UserError(f"{self.source} holds no rows.")

    @functools.cached_property
    def sha256(self) -> str:
        """Return a hash that is equal for the same content, in any format or kind of file."""
        digest = hashlib.sha256()
        for content in self._contents():
            digest.update(content + b"\n")
        return digest.hexdigest()

    def _contents(self) -> Iterator[bytes]:
        return (json.dumps(_content(self[index]), sort_keys=True).encode() for index in range(len(self)))

    @functools.cached_property
    def keys(self) -> list[bytes]:
        """Return a short hash of each example's content. Two examples are duplicates if their keys are equal."""
        return [hashlib.blake2b(content, digest_size=16).digest() for content in self._contents()]

    def hold_out(self, fraction: float, seed: int, groups: Sequence[Any] | None = None) -> Data:
        """Move a share of the examples, and at least one, into a new set, and return that set.

        Examples with equal entries in `groups` count as one, and move together. By default these are the duplicates.
        """
        keys = self.keys
        groups = groups or keys
        different = list(dict.fromkeys(groups))
        count = max(1, round(fraction * len(different)))
        if count >= len(different):
            raise UserError(f"--eval-fraction {fraction:g} of {len(different)} different rows leaves none to train on.")
        _ = self.sha256  # compute and cache the hash now, so that it stays the hash of the whole file
        chosen = set(random.Random(seed).sample(different, count))

        held_out = Data(self.source, self.skip_bad_rows, self.format)
        rows = list(zip(groups, self.records, self.places, keys, strict=True))
        self.records = []
        self.places = []
        self.keys = []
        held_out.keys = []
        for group, record, place, key in rows:
            target = held_out if group in chosen else self
            target.records.append(record)
            target.places.append(place)
            target.keys.append(key)
        return held_out


def _content(example: Example) -> Any:
    """Return the part of an example that its hash covers."""
    if isinstance(example, str):
        return formats.tidy(example)
    turns = []
    for message in example["messages"]:
        kept = {name: message[name] for name in _HASHED_FIELDS if name in message}
        turns.append(kept | {"content": formats.tidy(message.get("content", ""))})
    return turns if len(example) == 1 else example | {"messages": turns}


def of_conversations(chats: Sequence[builtin.Conversation], source: str = "builtin") -> Data:
    data = Data(source, format="messages")
    for number, chat in enumerate(chats, 1):
        data.add(f"row {number}", {"messages": chat})
    return data


def of_long_texts(tokens: int, max_examples: int | None = None) -> Data:
    if tokens > MOST_LONG_TOKENS:
        raise UserError(f"{builtin.LONG} has rows of up to {MOST_LONG_TOKENS:,} tokens, not {tokens:,}.")
    data = Data(builtin.LONG, format="text")
    for number, text in enumerate(builtin.long_texts(tokens)[:max_examples], 1):
        data.add(f"row {number}", text)
    return data


def is_builtin(source: str | None) -> bool:
    return source is None or (source == "builtin" and not Path(source).exists())


def load(
    source: str | None,
    *,
    max_examples: int | None = None,
    split: str = "train",
    columns: dict[str, str] | None = None,
    ignore_fields: Sequence[str] = (),
    skip_bad_rows: bool = False,
    encoding: str = "utf-8",
    reader: type[Reader] = Reader,
    seq_len: int = 512,
) -> Data:
    """Read a file or a Hub data set. A `source` of None gives the built-in task.

    `columns` maps our names for columns to the user's. `seq_len` sets the length of the built-in long texts.
    """
    if source == builtin.LONG and not Path(source).exists():
        return of_long_texts(seq_len, max_examples)
    if source is None or is_builtin(source):
        return of_conversations(builtin.training_examples(max_examples))
    columns = {ours: tables.column_name(theirs) for ours, theirs in (columns or {}).items()}
    if columns and set(columns) not in ({"prompt", "completion"}, {"messages"}, {"text"}):
        raise UserError("Name the prompt and completion columns together, or only the messages or the text column.")
    if _is_hub_id(source):
        records = tables.from_hub(source, split)
    else:
        records = tables.read(Path(source).expanduser(), set(columns.values()) or formats.KNOWN_COLUMNS, encoding)
    ignored = frozenset(map(tables.column_name, ignore_fields))
    if ignored.intersection(messages.REASONING_FIELDS):  # these are three names for the same field
        ignored = ignored.union(messages.REASONING_FIELDS)
    return _read_all(itertools.islice(records, max_examples), reader(columns, ignored), Data(source, skip_bad_rows))


def describe(source: str) -> str:
    """Return the words with which a run names its data."""
    if source == builtin.LONG and not Path(source).exists():
        return f"{source}, labkit's made-up text for timing a step"
    if is_builtin(source):
        return "labkit's built-in order slips, a toy task (--dataset names your own data)"
    return source


def _is_hub_id(source: str) -> bool:
    path = Path(source).expanduser()
    if path.exists() or path.suffix.lower() in tables.SUFFIXES:
        return False
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None


def _read_all(records: Iterable[json_rows.Record], reader: Reader, data: Data) -> Data:
    for place, value in progress.bar(records, "Reading"):
        try:
            if isinstance(value, UserError):
                raise value
            format, example, unused = reader.read(value)
            data.add(place, example)
        except UserError as error:
            data.reject(place, error)
            continue
        data.format = data.format or format
        data.unused.update(unused)
    if not data.records:
        raise data.refuse_as_empty()
    return data
