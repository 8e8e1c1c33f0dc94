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
from labkit.errors import UserError
from labkit.finetune.data import arrow_nulls, json_rows
from labkit.finetune.data.json_rows import Record

LIMIT = 1_000_000_000  # bytes; a file's examples are held in memory until they are tokenized
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt", ".md")
_SEPARATORS = ",;\t|"
_HEAD = 200_000  # characters by which a file's kind and header are recognised


@functools.lru_cache(1000)
def column_name(text: str) -> str:
    """Return a column's standard name: in lower case, with underscores for spaces and dashes."""
    return re.sub(r"[\s-]+", "_", str(text).strip().casefold())


def read(path: Path, known_columns: set[str], encoding: str = "utf-8") -> Iterator[Record]:
    """Yield a file's rows. The content decides the format, so a JSONL file that is named .json is read too."""
    files.require(path, LIMIT)
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _parquet(path)
    if magic.startswith((b"PK\x03", b"\x1f\x8b", b"\xd0\xcf")):
        raise UserError(f"{path} is a spreadsheet or an archive: save it as CSV or JSONL.")
    return _text_file(path, known_columns, encoding)


def _text_file(path: Path, known_columns: set[str], encoding: str) -> Iterator[Record]:
    with files.open_text(path, encoding) as file:
        head = file.read(_HEAD)
    # UTF-16 with no byte-order mark is also valid UTF-8, in which each Latin letter has a zero beside it.
    if re.search(r"\0.\0.\0", head[:100]):
        raise UserError(f"{path}, line 1: this is not {encoding.upper()} text. {files.NAME_THE_ENCODING}")
    suffix = path.suffix.lower()
    opens_as_json = re.match(r'\s*(\{\s*"|\[\s*[{\[])', head)
    with files.open_text(path, encoding) as file:
        if opens_as_json or suffix in (".json", ".jsonl", ".ndjson"):
            yield from json_rows.read(str(path), file, known_columns)
        elif suffix in (".txt", ".md") and _header(head, known_columns, at_least=2) is None:
            yield from _text_lines(file)
        else:
            yield from _csv(path, file, head, known_columns)


def _text_lines(file: TextIO) -> Iterator[Record]:
    number = 0
    while line := file.readline(json_rows.ROW_LIMIT + 1):
        number += 1
        if len(line) > json_rows.ROW_LIMIT:
            yield f"line {number}", UserError(json_rows.TOO_LONG)
            _pass_over_line(file, line)
        elif line.strip():
            yield f"line {number}", {"text": line.strip()}


def _pass_over_line(file: TextIO, start: str) -> int:
    """Skip the rest of the line that begins with `start`, a piece at a time. Return the number of quotes in it."""
    piece = start
    quotes = start.count('"')
    while piece and not piece.endswith("\n"):
        piece = file.readline(json_rows.ROW_LIMIT)
        quotes += piece.count('"')
    return quotes


def from_hub(name: str, split: str) -> Iterator[Record]:
    """Yield the rows of a Hub data set. It is streamed, so `--max-examples` downloads no more than it needs."""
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
        file = pyarrow.parquet.ParquetFile(path)
        _require_short_rows(path, file.metadata)
        rows = itertools.chain.from_iterable(map(_rows_of_batch, file.iter_batches(batch_size=1000)))
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None


def _require_short_rows(path: Path, metadata: Any) -> None:
    """Refuse rows that are far too long on average, before parquet unpacks a whole group of them at once."""
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        # The size counts each value's statistics and headers too, so a group is refused only when it is far too large.
        if group.total_byte_size > 4 * json_rows.ROW_LIMIT * max(1, group.num_rows):
            last_row = first_row + group.num_rows - 1
            raise UserError(f"{path}, in rows {first_row} to {last_row}: {json_rows.TOO_LONG}")
        first_row += group.num_rows


def _rows_of_batch(batch: Any) -> Iterator[Any]:
    """Yield a batch's rows. One that is too long is never converted, since that takes several times its size."""
    if batch.nbytes <= json_rows.ROW_LIMIT:
        yield from map(_without_padding, batch.to_pylist())
        return
    for index in range(batch.num_rows):
        row = batch.slice(index, 1)
        if row.nbytes > json_rows.ROW_LIMIT:
            yield UserError(json_rows.TOO_LONG)
        else:
            yield _without_padding(row.to_pylist()[0])


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    return {column: arrow_nulls.without_nulls(value) for column, value in row.items()}


def _header(text: str, known: set[str], at_least: int = 1) -> tuple[int, str] | None:
    """Return the index of the header line and its separator, or None. Title lines may stand above the header.

    The header is the line with the most `known` column names. `csv.Sniffer` cannot be used: a title or a long text
    misleads it.
    """
    best = None
    most = at_least - 1
    for index, line in enumerate(text.split("\n", 20)[:20]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if (count := len(known & {column_name(cell) for cell in cells})) > most:
                best = (index, separator)
                most = count
        if most >= 2:
            break
    return best


class _CsvLines:
    """Gives a file's lines to `csv.reader`, which would otherwise hold a row of any size in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.start_row()

    def start_row(self) -> None:
        self.row_size = 0  # so far: a cell in quotes may go on over several lines
        self.is_too_long = False

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(json_rows.ROW_LIMIT + 1):
            is_first_line = self.row_size == 0
            self.row_size += len(line)
            if self.row_size <= json_rows.ROW_LIMIT:
                yield line
                continue
            self.is_too_long = True
            if not is_first_line or _pass_over_line(self.file, line) % 2 == 1:
                raise csv.Error  # the row ends inside quotes, so nothing shows where the next one starts
            yield "\n"


def _csv(path: Path, file: TextIO, head: str, known: set[str]) -> Iterator[Record]:
    first_line = head.lstrip().partition("\n")[0]
    commonest = max(_SEPARATORS, key=first_line.count)  # with no known column, it lets the error list the columns
    skipped, separator = _header(head, known) or (0, commonest)
    csv.field_size_limit(json_rows.ROW_LIMIT)
    for _ in range(skipped):
        file.readline()
    lines = _CsvLines(file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            place = f"line {line}"
            line = skipped + reader.line_num + 1
            if lines.is_too_long:
                yield place, UserError(json_rows.TOO_LONG)
            lines.start_row()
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
        if lines.is_too_long:
            raise UserError(f"{path}, line {line}: a quote is unclosed, or {json_rows.TOO_LONG}") from None
        raise UserError(f"{path}, line {line}: a quote is unclosed or misplaced ({error}).") from None
