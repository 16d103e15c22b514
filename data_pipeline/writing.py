"""Rows -> MDS shards, their index and the manifest."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .atomic import new_folder, sync, write_file
from .errors import InputError
from .manifest import (
    FREQUENCIES,
    MANIFEST,
    SPLITS,
    TOKENIZER,
    Frequencies,
    Manifest,
    SplitCounts,
    TokenizerInfo,
    checksum,
)
from .rows import NO_LABEL, Row
from .tokenizer import Tokenizer

SHARD_BYTES = 32 << 20


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def rows_per_shard(row_bytes: int, shard_bytes: int = SHARD_BYTES) -> int:
    """A power of two, so that the blocks of the data order tile the shards."""
    return 1 << (max(1, shard_bytes // row_bytes).bit_length() - 1)


def shard_name(number: int) -> str:
    return f"shard.{number:05}.mds"


def is_written(folder: Path, number: int) -> bool:
    return (folder / f"{shard_name(number)}.json").exists()


def write_shard(folder: Path, number: int, samples: Sequence[Mapping[str, NDArray[Any]]]) -> None:
    """Write one shard, then its entry for the index beside it. Shards can be written in any order, by any process."""
    from streaming import MDSWriter  # takes seconds

    name = shard_name(number)
    draft = folder.resolve() / f".{name}.partial"
    shutil.rmtree(draft, ignore_errors=True)
    columns = {column: f"ndarray:{array.dtype.name}" for column, array in samples[0].items()}
    with MDSWriter(out=str(draft), columns=columns, hashes=["xxh64"], size_limit=None) as writer:
        for sample in samples:
            writer.write(dict(sample))
    (entry,) = json.loads((draft / "index.json").read_bytes())["shards"]
    written = draft / entry["raw_data"]["basename"]
    sync(written)
    written.replace(folder / name)
    entry["raw_data"]["basename"] = name
    write_file(folder / f"{name}.json", json.dumps(entry).encode())
    shutil.rmtree(draft)


def write_index(folder: Path, shards: int) -> None:
    """Join the shards' entries into the index that mosaicml-streaming reads."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = [folder / f"{shard_name(number)}.json" for number in range(shards)]
    if not (folder / "index.json").exists():
        index = {"version": 2, "shards": [json.loads(entry.read_bytes()) for entry in entries]}
        write_file(folder / "index.json", json.dumps(index, sort_keys=True).encode())
    for entry in entries:
        entry.unlink(missing_ok=True)


def write_rows(folder: Path, number: int, rows: Iterable[Row], dtype: str) -> None:
    types = {"tokens": dtype, "lengths": "uint32", "prompts": "uint32", "labels": "int32"}
    samples = [
        {column: array.astype(types[column], copy=False) for column, array in vars(row).items() if array is not None}
        for row in rows
    ]
    write_shard(folder, number, samples)


def write_manifest(
    out: Path,
    tokenizer: Tokenizer,
    tokenizer_name: str,
    seq_len: int,
    shard_rows: int,
    splits: dict[str, SplitCounts],
    frequencies: Frequencies,
) -> Manifest:
    """The last step, after both splits' indexes."""
    (out / TOKENIZER).mkdir(exist_ok=True)
    files = {f"{TOKENIZER}/{name}": content for name, content in tokenizer.files().items()}
    files[FREQUENCIES] = frequencies.to_bytes()
    for name, content in files.items():
        write_file(out / name, content)
    names = [*files, *(f"{split}/index.json" for split in SPLITS)]
    manifest = Manifest(
        tokenizer=TokenizerInfo(
            name=tokenizer_name,
            fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            bos=tokenizer.bos,
            eos=tokenizer.eos,
        ),
        seq_len=seq_len,
        rows_per_shard=shard_rows,
        splits=splits,
        checksums={name: checksum((out / name).read_bytes()) for name in names},
    )
    write_file(out / MANIFEST, manifest.model_dump_json(indent=2).encode())
    return manifest


def write_dataset(
    out: Path, tokenizer: Tokenizer, train: Sequence[Row], val: Sequence[Row] = (), shard_bytes: int = SHARD_BYTES
) -> Manifest:
    """A dataset from rows made in Python, which may have prompts or labels of their own."""
    vocab_size, seq_len = tokenizer.vocab_size, len(train[0].tokens)
    dtype = token_dtype(vocab_size)
    shard_rows = rows_per_shard(seq_len * np.dtype(dtype).itemsize, shard_bytes)
    splits = {}
    with new_folder(out) as draft:
        for split, rows in zip(SPLITS, (train, val), strict=True):
            for number, row in enumerate(rows):
                _check_row(row, train[0], vocab_size, f"{split} row {number}")
            starts = range(0, len(rows), shard_rows)
            for number, start in enumerate(starts):
                write_rows(draft / split, number, rows[start : start + shard_rows], dtype)
            write_index(draft / split, len(starts))
            tokens, documents = sum(int(row.lengths.sum()) for row in rows), sum(len(row.lengths) for row in rows)
            splits[split] = SplitCounts(rows=len(rows), tokens=tokens, documents=documents)
        return write_manifest(draft, tokenizer, "custom", seq_len, shard_rows, splits, _count(train, vocab_size))


def _check_row(row: Row, first: Row, vocab_size: int, where: str) -> None:
    if len(row.tokens) != len(first.tokens) or row.lengths.sum() > len(row.tokens) or row.lengths.min(initial=1) < 1:
        raise InputError(f"{where}: rows must be equally long, and hold their documents, none of them empty")
    if (row.prompts is None, row.labels is None) != (first.prompts is None, first.labels is None):
        raise InputError(f"{where}: either all rows have prompts or none does, and the same for labels")
    ids = row.tokens if row.labels is None else np.append(row.tokens, row.labels[row.labels != NO_LABEL])
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise InputError(f"{where}: an id lies outside the tokenizer's vocabulary of {vocab_size}")


def _count(rows: Sequence[Row], vocab_size: int) -> Frequencies:
    counts = Frequencies(*(np.zeros(size, np.int64) for size in (vocab_size, vocab_size, len(rows[0].tokens) + 1)))
    for row in rows:
        labels = Row(row.expand()[2], row.lengths).documents()
        for document, its_labels in zip(row.documents(), labels, strict=True):
            np.add.at(counts.tokens, document, 1)
            counts.documents[np.unique(document)] += 1
            counts.targets[np.count_nonzero(its_labels != NO_LABEL)] += 1
    return counts
