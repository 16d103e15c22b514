"""Writes rows to a dataset's shards, and writes its manifest."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from .atomic import new_folder, write_file
from .chat import CHAT
from .errors import InputError
from .manifest import FREQUENCIES, MANIFEST, SPLITS, TOKENIZER, Frequencies, Manifest, SplitCounts, checksum
from .mds import write_index, write_shard
from .rows import NO_LABEL, Row, expand
from .tokenizer import Tokenizer

SHARD_BYTES = 32 << 20
COUNTED_ROWS = 256  # how many rows are counted at a time


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def rows_per_shard(row_bytes: int, shard_bytes: int = SHARD_BYTES) -> int:
    """Return a power of two, so that the blocks of the data order tile the shards."""
    return 1 << (max(1, shard_bytes // row_bytes).bit_length() - 1)


def write_rows(folder: Path, number: int, count: int, rows: Iterable[Row], dtype: str) -> None:
    types = {"tokens": dtype, "lengths": "uint32", "prompts": "uint32", "labels": "int32"}
    samples = (
        {column: array.astype(types[column], copy=False) for column, array in vars(row).items() if array is not None}
        for row in rows
    )
    write_shard(folder, number, count, samples)


def write_manifest(
    out: Path,
    tokenizer: Tokenizer,
    tokenizer_name: str,
    seq_len: int,
    shard_rows: int,
    splits: dict[str, SplitCounts],
    frequencies: Frequencies,
    others: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Write the tokenizer, the frequencies and the manifest. Call it last, after both splits' indexes exist."""
    (out / TOKENIZER).mkdir(exist_ok=True)
    files = {f"{TOKENIZER}/{name}": content for name, content in tokenizer.files().items()}
    files |= {FREQUENCIES: frequencies.to_bytes(), **(others or {})}
    for name, content in files.items():
        write_file(out / name, content)
    names = [*files, *(f"{split}/index.json" for split in SPLITS)]
    checksums = {name: checksum((out / name).read_bytes()) for name in names}
    info = tokenizer.info(tokenizer_name)
    manifest = Manifest(tokenizer=info, seq_len=seq_len, rows_per_shard=shard_rows, splits=splits, checksums=checksums)
    if CHAT in files:
        manifest.document = f"a conversation, by the template in {CHAT}"
    write_file(out / MANIFEST, manifest.model_dump_json(indent=2).encode())
    return manifest


def write_dataset(
    out: Path,
    tokenizer: Tokenizer,
    train: Sequence[Row],
    val: Sequence[Row] = (),
    shard_bytes: int = SHARD_BYTES,
    files: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Write a dataset from rows made in Python, which may have their own prompts or labels. Store `files` in it."""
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
                part = rows[start : start + shard_rows]
                write_rows(draft / split, number, len(part), part, dtype)
            write_index(draft / split, len(starts))
            tokens, documents = sum(int(row.lengths.sum()) for row in rows), sum(len(row.lengths) for row in rows)
            splits[split] = SplitCounts(rows=len(rows), tokens=tokens, documents=documents)
        return write_manifest(draft, tokenizer, "custom", seq_len, shard_rows, splits, _count(train, vocab_size), files)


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
    for start in range(0, len(rows), COUNTED_ROWS):
        part = rows[start : start + COUNTED_ROWS]
        unpadded = [ints[:, : row.lengths.sum()] for row, ints in zip(part, expand(part), strict=True)]
        tokens, _, labels = np.concatenate(unpadded, axis=1)
        lengths = np.concatenate([row.lengths for row in part]).astype(np.int64)
        document_ids = np.repeat(np.arange(len(lengths)), lengths)
        np.add.at(counts.tokens, tokens, 1)
        np.add.at(counts.documents, np.unique(document_ids * vocab_size + tokens) % vocab_size, 1)
        np.add.at(counts.targets, np.bincount(document_ids[labels != NO_LABEL], minlength=len(lengths)), 1)
    return counts
