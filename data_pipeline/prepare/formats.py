"""Reads the documents of one file, exactly as they are written.

`datasets` is not used here: its readers turn "2020-01-02" into a timestamp and "NA" into None, and drop CR.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO

from .. import compression
from ..compression import UNREADABLE, open_text
from ..errors import InputError
from .conversations import chat_columns, conversation_of

MAX_DOCUMENT = 50_000_000  # characters; War and Peace has 3.2 million
MAX_LINE = 7 * MAX_DOCUMENT  # JSON may spell a character as six, and a line holds other columns too
FileFormat = Literal["text", "jsonl", "csv", "csv-semicolon", "tsv", "tsv-plain", "parquet", "arrow"]
SNIFFED = 16  # characters
OBJECT = re.compile(r'\{ *["}]')
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".jl", ".json")
SUFFIXES = dict.fromkeys(JSONL_SUFFIXES, "jsonl") | {f".{name}": name for name in ("parquet", "arrow", "csv", "tsv")}
DELIMITERS = {"csv": ",", "csv-semicolon": ";", "tsv": "\t", "tsv-plain": "\t"}


@dataclass(frozen=True)
class ReadOptions:
    column: str = "text"
    separator: str | None = None  # separates the documents of a text file
    format: str | None = None  # by default, it is inferred from each file
    hub_config: str | None = None
    hub_split: str = "train"
    chat: bool = False  # then each record is a conversation

    def columns(self, found: Sequence[str], where: str) -> list[str]:
        """Choose what to read of a table's columns."""
        if self.chat:
            return chat_columns(found, where)
        if self.column not in found:
            raise _no_column(where, self.column, list(found))
        return [self.column]


def with_escapes(text: str) -> str:
    """Turn \\n, \\r and \\t, as they are typed on a command line or in a recipe, into their characters."""
    return text.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t")


def mended(text: str) -> str:
    """Return the text with U+FFFD for each half of a surrogate pair that lacks its other half."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def format_by_name(path: Path, options: ReadOptions) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in compression.SUFFIXES else path
    plain = plain.with_suffix("") if plain.suffix[1:].isdecimal() else plain  # a piece from `split`
    return options.format or SUFFIXES.get(plain.suffix.lower(), "text")


def format_of(path: Path, options: ReadOptions) -> str:
    """Return the file's format. One whose name says nothing, but that starts with a JSON object's line, is JSONL."""
    if (kind := format_by_name(path, options)) != "text" or options.format or options.separator:
        return kind
    with suppress(ValueError, RecursionError, *UNREADABLE), open_text(path) as file:
        if OBJECT.match(start := file.read(SNIFFED).lstrip()):
            first, _, rest = (start + file.readline(MAX_LINE)).partition("\n")
            if options.column in json.loads(first) or options.chat or OBJECT.match(rest + file.read(SNIFFED)):
                return "jsonl"
    return kind


def read_file(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yield the file's documents. A null text is yielded as an empty string."""
    try:
        yield from READERS[format_of(path, options)](path, options)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); convert it or leave it out") from None
    except UNREADABLE as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def text_of(record: Any, options: ReadOptions, where: str) -> str:
    column = "messages" if options.chat else options.column
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object such as {{"{column}": "..."}}, not a {type(record).__name__}')
    if options.chat:
        return _checked(conversation_of(record, where), where)
    if column not in record:
        raise _no_column(where, column, list(record))
    text = record[column]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f"{where}: column {column!r} holds a value of type {type(text).__name__}, not text")
    return _checked(text, where)


def _no_column(where: str, column: str, found: list[str]) -> InputError:
    advice = "for chats, add --chat" if {"messages", "completion"} & set(found) else "choose one with --text-column"
    return InputError(f"{where}: no column {column!r}, only {str(found)[:200]}; {advice}")


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a document is over the limit of {MAX_DOCUMENT:,} characters; split it (a text file with --separator)"
    )


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_DOCUMENT:
        raise _too_long(where)
    return text


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise _too_long(str(path))
        yield line


def _read_text(path: Path, options: ReadOptions) -> Iterator[str]:
    if options.chat:
        raise InputError(f"{path} is read as plain text, which holds no chats; set --format")
    if options.column != ReadOptions.column:
        raise InputError(f"{path} is read as plain text, which has no column {options.column!r}; set --format")
    with open_text(path) as file:
        if "\0" in (rest := file.read(1024)):
            raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes); convert it or leave it out")
        if options.separator is None:
            yield _checked(rest + file.read(MAX_DOCUMENT), str(path))
            return
        separator = re.compile(r"\r?\n".join(map(re.escape, re.split("\r?\n", options.separator))))
        while more := file.read(max(1 << 20, len(rest))):
            *documents, rest = separator.split(rest + more)
            yield from (_checked(text, str(path)) for text in documents)
            _checked(rest, str(path))
        *documents, rest = separator.split(rest)
        yield from documents
        if rest.strip("\r\n"):  # the line break that ends a file is no document
            yield rest


def _read_jsonl(path: Path, options: ReadOptions) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(_lines(file, path), 1):
            # Files joined with `cat` keep their byte-order marks.
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                cause = "it starts an array" if line.startswith("[") else cause
                raise InputError(f"{where}: not valid JSON ({cause}); each line must hold one object") from None
            yield text_of(record, options, where)


def _read_table(path: Path, options: ReadOptions) -> Iterator[str]:
    csv.field_size_limit(MAX_DOCUMENT)
    kind = format_of(path, options)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if kind == "tsv-plain" else csv.QUOTE_MINIMAL
    with open_text(path) as file:
        first = file.readline(MAX_LINE)
        lines = chain([first], _lines(file, path))
        spaced = f"{DELIMITERS[kind]} " in first  # the header shows that the table was typed by hand
        table = csv.reader(lines, delimiter=DELIMITERS[kind], quoting=quoting, skipinitialspace=spaced, strict=True)
        try:
            header = next(([name.strip() for name in cells] for cells in table if "".join(cells).strip()), None)
            if header is None:
                return
            if options.column not in header and len(header) == 1 and not options.chat:
                raise InputError(
                    f"{path}: the first row, {header[0][:100]!r}, is no header with a column {options.column!r}; "
                    "remove any rows above the header, or set --text-column or --format (tsv, csv-semicolon)"
                )
            columns = {name: header.index(name) for name in options.columns(header, str(path))}
            for name in (name for name in columns if header.count(name) > 1):
                raise InputError(f"{path}: more than one column is named {name!r}; rename the others")
            for cells in table:
                if not "".join(cells).strip():
                    yield from [""] if any(cells) or len(cells) == len(header) else []
                elif len(cells) <= max(columns.values()) or len(cells) > len(header):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}; is a quote missing?")
                else:
                    record = {name: cells[column] for name, column in columns.items()}
                    yield text_of(record, options, f"{path}, line {table.line_num}")
        except csv.Error as error:
            advice = "; if its quotes are plain text, use --format tsv-plain" * (kind == "tsv")
            raise InputError(f"{path}, line {table.line_num}: {error}{advice}") from None


def _read_columns(path: Path, options: ReadOptions) -> Iterator[str]:
    import pyarrow

    kind = format_of(path, options)
    try:
        batches = _parquet_batches(path, options) if kind == "parquet" else _arrow_batches(path)
        for number, record in enumerate((each for batch in batches for each in _records(batch, path, options)), 1):
            yield text_of(record, options, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a valid {kind.title()} file: {error}") from None


def _parquet_batches(path: Path, options: ReadOptions) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from file.iter_batches(batch_size=256, columns=options.columns(file.schema_arrow.names, str(path)))


def _arrow_batches(path: Path) -> Iterator[Any]:
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        file.seek(8 if file.read(6) == b"ARROW1" else 0)  # after those, a file is a stream
        yield from pyarrow.ipc.open_stream(file)


def _records(batch: Any, path: Path, options: ReadOptions) -> Iterator[dict[str, Any]]:
    names = options.columns(batch.schema.names, str(path))
    return (dict(zip(names, row, strict=True)) for row in zip(*(_cells(batch, name) for name in names), strict=True))


def _cells(batch: Any, column: str) -> list[Any]:
    try:
        return list(batch[column].to_pylist())
    except UnicodeDecodeError:
        return [each and each.decode(errors="surrogatepass") for each in batch[column].cast("large_binary").to_pylist()]


READERS: dict[str, Callable[[Path, ReadOptions], Iterator[str]]] = {
    "text": _read_text,
    "jsonl": _read_jsonl,
    **dict.fromkeys(DELIMITERS, _read_table),
    **dict.fromkeys(("parquet", "arrow"), _read_columns),
}
