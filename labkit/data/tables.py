"""Read rows from a JSONL, JSON, CSV, parquet or text file, remembering where each came from."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit import files
from labkit.errors import UserError

LIMIT = 1_000_000_000  # bytes; a file is read into memory whole
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")
Record = tuple[str, Any]  # such as ("line 3", {"prompt": ..., "completion": ...})
_OPENS_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|from|content)"')
_SPACE = re.compile(r"[\s,]*")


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
    text = re.sub(r"\r\n?", "\n", files.read_text(path, LIMIT))
    suffix = path.suffix.lower()
    opens_as_json = re.match(r'\s*(\{\s*"|\[\s*[{\[])', text)
    if opens_as_json or suffix in (".json", ".jsonl", ".ndjson"):
        return _json(path, text)
    if suffix in (".txt", ".md") and _header(text, known_columns, at_least=2) is None:
        return ((f"line {n}", {"text": line}) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    return _csv(path, text, known_columns)


def from_hub(name: str, split: str) -> Iterator[Record]:
    """Streamed, so that `--max-examples` downloads no more than it needs."""
    import datasets

    try:
        for number, row in enumerate(datasets.load_dataset(name, split=split, streaming=True), 1):
            yield f"row {number}", row
    except Exception as error:  # each layer of the network has errors of its own
        raise UserError(
            f"{name} is not a file, and could not be read from the Hub: {' '.join(str(error).split())[:200]}"
        ) from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None


def _json(path: Path, text: str) -> Iterator[Record]:
    """One value a line, one array of values, or one object that holds such an array."""
    decoder = json.JSONDecoder(strict=False)
    position = _skip(text, 0)
    line = 1
    counted = 0
    # A file of `[{"role": ...}]` lines holds one conversation a line; any other `[` opens the list of rows.
    in_array = text.startswith("[", position) and not _OPENS_CONVERSATION.match(text, position)
    if in_array:
        position += 1
    while (position := _skip(text, position)) < len(text):
        line = line + text.count("\n", counted, position)
        counted = position
        if in_array and text[position] == "]":
            position = position + 1
            in_array = False
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {line}: the row that starts here is not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: this row is nested too deeply.") from None
        if rows := _wrapped_rows(value):
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield f"line {line}", value
    if in_array:
        raise UserError(f"{path} ends before its closing ]: it was cut short.")


def _wrapped_rows(value: Any) -> list[Any]:
    """The rows of an object such as {"data": [...]}; none if the value is a row itself."""
    if isinstance(value, dict):
        for key in ("data", "rows", "train", "examples"):
            rows = value.get(key)
            if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                return rows
    return []


def _skip(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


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


def _csv(path: Path, text: str, known: set[str]) -> Iterator[Record]:
    first = text.lstrip().partition("\n")[0]
    skipped, separator = _header(text, known) or (0, max(",;\t|", key=first.count))
    csv.field_size_limit(LIMIT)
    body = io.StringIO(text.split("\n", skipped)[-1])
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
                raise UserError(
                    f"{path}, {place}: {len(cells)} cells under {len(names)} headers; "
                    f"put quotes around text that holds {separator!r}."
                )
            elif [column_name(cell) for cell in cells] != names:  # joined files repeat their header
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is unclosed or misplaced ({error}).") from None
