"""Reads the documents of one file, exactly as they are written.

`datasets` is not used here: its readers turn "2020-01-02" into a timestamp and "NA" into None, and drop CR.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO

from ..errors import InputError

MAX_DOCUMENT = 50_000_000  # characters; War and Peace has 3.2 million
MAX_LINE = 7 * MAX_DOCUMENT  # JSON may spell a character as six, and a line holds other columns too
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".jl", ".json")
SUFFIXES = dict.fromkeys(JSONL_SUFFIXES, "jsonl") | {".parquet": "parquet", ".csv": "csv", ".tsv": "tsv"}
DELIMITERS = {"csv": ",", "csv-semicolon": ";", "tsv": "\t", "tsv-plain": "\t"}
UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class ReadOptions:
    column: str = "text"
    separator: str | None = None  # separates the documents of a text file
    format: str | None = None  # by default, it is inferred from each file's suffix
    hub_config: str | None = None
    hub_split: str = "train"


def format_of(path: Path, options: ReadOptions) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    plain = plain.with_suffix("") if plain.suffix[1:].isdecimal() else plain  # a piece from `split`
    return options.format or SUFFIXES.get(plain.suffix.lower(), "text")


def read_file(path: Path, options: ReadOptions) -> Iterator[str]:
    """Yield the file's documents. A null text is yielded as an empty string."""
    try:
        yield from READERS[format_of(path, options)](path, options)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); convert it or leave it out") from None
    except UNREADABLE as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def text_of(record: Any, column: str, where: str) -> str:
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object such as {{"{column}": "..."}}, not a {type(record).__name__}')
    if column not in record:
        raise _no_column(where, column, list(record))
    text = record[column]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f"{where}: column {column!r} holds a value of type {type(text).__name__}, not text")
    return _checked(text, where)


def _no_column(where: str, column: str, found: list[str]) -> InputError:
    return InputError(f"{where}: no column {column!r}, only {str(found)[:200]}; choose one with --text-column")


def _too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a document is over the limit of {MAX_DOCUMENT:,} characters; split it (a text file with --separator)"
    )


def _checked(text: str, where: str) -> str:
    if len(text) > MAX_DOCUMENT:
        raise _too_long(where)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: the text holds {text[error.start]!r}, half of a surrogate pair") from None
    return text


def _open_zstd(path: Path) -> Any:
    import pyarrow  # unlike `zstandard`, it notices a file that was cut short

    return pyarrow.input_stream(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def _open(path: Path) -> TextIO:
    opener = COMPRESSIONS.get(path.suffix.lower())
    return io.TextIOWrapper(opener(path) if opener else path.open("rb"), encoding="utf-8-sig", newline="")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise _too_long(str(path))
        yield line


def _read_text(path: Path, options: ReadOptions) -> Iterator[str]:
    if options.column != ReadOptions.column:
        raise InputError(f"{path} is read as plain text, which has no column {options.column!r}; set --format")
    with _open(path) as file:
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
    with _open(path) as file:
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
            yield text_of(record, options.column, where)


def _read_table(path: Path, options: ReadOptions) -> Iterator[str]:
    csv.field_size_limit(MAX_DOCUMENT)
    kind = format_of(path, options)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if kind == "tsv-plain" else csv.QUOTE_MINIMAL
    with _open(path) as file:
        first = file.readline(MAX_LINE)
        lines = chain([first], _lines(file, path))
        spaced = f"{DELIMITERS[kind]} " in first  # the header shows that the table was typed by hand
        table = csv.reader(lines, delimiter=DELIMITERS[kind], quoting=quoting, skipinitialspace=spaced, strict=True)
        try:
            header = next(([name.strip() for name in cells] for cells in table if "".join(cells).strip()), None)
            if header is None:
                return
            if options.column not in header:
                if len(header) == 1:
                    raise InputError(
                        f"{path}: the first row, {header[0][:100]!r}, is no header with a column {options.column!r}; "
                        "remove any rows above the header, or set --text-column or --format (tsv, csv-semicolon)"
                    )
                raise _no_column(str(path), options.column, header)
            if header.count(options.column) > 1:
                raise InputError(f"{path}: more than one column is named {options.column!r}; rename the others")
            column = header.index(options.column)
            for cells in table:
                if not "".join(cells).strip():
                    yield from [""] if any(cells) or len(cells) == len(header) else []
                elif len(cells) <= column or len(cells) > len(header):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}; is a quote missing?")
                else:
                    yield cells[column]
        except csv.Error as error:
            advice = "; if its quotes are plain text, use --format tsv-plain" * (kind == "tsv")
            raise InputError(f"{path}, line {table.line_num}: {error}{advice}") from None


def _read_parquet(path: Path, options: ReadOptions) -> Iterator[str]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if options.column not in file.schema_arrow.names:
                raise _no_column(str(path), options.column, file.schema_arrow.names)
            batches = file.iter_batches(batch_size=256, columns=[options.column])
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield text_of(record, options.column, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a valid Parquet file: {error}") from None


READERS: dict[str, Callable[[Path, ReadOptions], Iterator[str]]] = {
    "text": _read_text,
    "jsonl": _read_jsonl,
    **dict.fromkeys(DELIMITERS, _read_table),
    "parquet": _read_parquet,
}
