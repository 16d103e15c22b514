"""Reads a benchmark's data from a local file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec

from data_pipeline.compression import UNREADABLE, open_text
from data_pipeline.errors import InputError

Records = list[dict[str, Any]]


def read_records(path: Path) -> Records:
    """Read JSONL, which may be compressed, or Parquet. This avoids `datasets`, which would turn text into dates."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    try:
        if path.suffix == ".parquet":
            from pyarrow import parquet

            return parquet.read_table(path).to_pylist()
        zipped = fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rt", "zip", "utf-8-sig")
        with zipped if path.suffix == ".zip" else open_text(path) as file:
            records = [_record(line, f"{path}, line {number}") for number, line in enumerate(file, 1) if line.strip()]
    except (*UNREADABLE, BadZipFile, ValueError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 JSONL or as Parquet: {error}") from None
    if not records:
        raise InputError(f"{path} is empty")
    return records


def local_splits(data: Mapping[str, str], task: str, own_split: str) -> dict[str, Records]:
    """Return the task's records by split. The keys of `data` are TASK, for the scored split, or TASK:SPLIT."""
    named = {key.partition(":"): file for key, file in data.items()}
    return {split or own_split: read_records(Path(file)) for (name, _, split), file in named.items() if name == task}


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where}: not valid JSON ({error}); each line must hold one object") from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: each line must hold one object")
    return record


def read_prompts(path: Path) -> list[tuple[str, str]]:
    """Return each prompt's kind, such as prose or code, and its text."""
    records = read_records(path)
    for number, record in enumerate(records, 1):
        if not isinstance(record.get("text"), str):
            raise InputError(f'{path}: prompt {number} has no "text"')
    return [(str(record.get("kind") or "all"), record["text"]) for record in records]
