"""Read rows from a JSONL, JSON, CSV, parquet or text file, remembering where each came from."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from labkit import files
from labkit.data import json_rows
from labkit.data.json_rows import Record
from labkit.errors import UserError

LIMIT = 1_000_000_000  # bytes; a file's examples are held in memory until they are tokenized
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")
_HEAD = 200_000  # characters by which a file's kind and header are recognised


@functools.lru_cache(1000)
def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", str(text).strip().casefold())


def read(path: Path, known_columns: set[str]) -> Iterator[Record]:
    """The content decides the format, so a JSONL file that is named .json still reads."""
    files.require(path, LIMIT)
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _parquet(path)
    if magic.startswith((b"PK\x03", b"\x1f\x8b", b"\xd0\xcf")):
        raise UserError(f"{path} is a spreadsheet or an archive: save it as CSV or JSONL.")
    return _text_file(path, known_columns)


def _text_file(path: Path, known_columns: set[str]) -> Iterator[Record]:
    with files.open_text(path) as file:
        head = file.read(_HEAD)
    suffix = path.suffix.lower()
    opens_as_json = re.match(r'\s*(\{\s*"|\[\s*[{\[])', head)
    with files.open_text(path) as file:
        if opens_as_json or suffix in (".json", ".jsonl", ".ndjson"):
            yield from json_rows.read(str(path), file, known_columns)
        elif suffix in (".txt", ".md") and _header(head, known_columns, at_least=2) is None:
            yield from ((f"line {n}", {"text": line.strip()}) for n, line in enumerate(file, 1) if line.strip())
        else:
            yield from _csv(path, file, head, known_columns)


def from_hub(name: str, split: str) -> Iterator[Record]:
    """Streamed, so that `--max-examples` downloads no more than it needs."""
    import datasets

    try:
        for number, row in enumerate(datasets.load_dataset(name, split=split, streaming=True), 1):
            yield f"row {number}", _without_padding(row)
    except Exception as error:  # each layer of the network has errors of its own
        raise UserError(
            f"{name} is not a file, and could not be read from the Hub: {' '.join(str(error).split())[:200]}"
        ) from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1000)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", _without_padding(row)) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column the same keys, so each tool call would hold all the others' arguments."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return value

    return {column: clean(value) for column, value in row.items()}


def _header(text: str, known: set[str], at_least: int = 1) -> tuple[int, str] | None:
    """The index of the header line and its separator. Title lines may stand above it."""
    best = None
    most = at_least - 1
    for index, line in enumerate(text.split("\n", 20)[:20]):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if (count := len(known & {column_name(cell) for cell in cells})) > most:
                best, most = (index, separator), count
        if most >= 2:
            break
    return best


def _csv(path: Path, file: TextIO, head: str, known: set[str]) -> Iterator[Record]:
    first = head.lstrip().partition("\n")[0]
    skipped, separator = _header(head, known) or (0, max(",;\t|", key=first.count))
    csv.field_size_limit(LIMIT)
    body = itertools.islice(file, skipped, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            place = f"line {line}"
            line = skipped + reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not names:
                names = [column_name(cell) for cell in cells]
                if twice := [name for name in known if names.count(name) > 1]:
                    raise UserError(f"{path}, {place}: two columns are named {twice[0]}.")
            elif any(cell.strip() for cell in cells[len(names) :]):
                advice = f"put quotes around text that holds {separator!r}."
                yield place, UserError(f"{len(cells)} cells under {len(names)} headers; {advice}")
            elif [column_name(cell[:200]) for cell in cells] != names:  # joined files repeat their header
                yield place, {name: cell.rstrip() for name, cell in zip(names, cells, strict=False)}
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is unclosed or misplaced ({error}).") from None
