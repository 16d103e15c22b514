"""Runs the first pass of `data prepare`: writes one unit of a source to disk as tokens, resumable at any point."""

import json
import operator
import os
import struct
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
import xxhash
from numpy.typing import NDArray

from ..atomic import sync, write_file
from ..chat import CHAT, ChatTemplate, matching_special_tokens
from ..manifest import SPLITS
from ..rows import Ints
from ..tokenizer import Tokenizer
from .formats import mended

BATCH_CHARACTERS = 1 << 18
SAVE_SECONDS = 5
KINDS = ("tokens", "ends", "hashes")  # the files of each split
SCORED = 1 << 31  # marks the assistant's tokens in a chat, until it is packed
FLAWS = ("surrogates", "altered", "too long", "unscored")  # the last two kinds of document are left out


@dataclass(frozen=True)
class Encoded:
    """Holds a batch of tokenized documents, each as BOS text EOS or as its chat template gives it."""

    read: int  # how many documents were read, including empty ones
    flawed: tuple[int, ...]  # how many have each of FLAWS
    tokens: dict[str, Ints]  # each split's documents, concatenated
    lengths: dict[str, Ints]
    hashes: dict[str, list[int]]  # of each document's text
    ids: Ints  # the distinct tokens of the training documents
    counts: Ints  # [2, ids]: how often each occurs, and in how many documents


def batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in documents:
        batch.append(text)
        size += len(text) + 1
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def count_tokens(tokens: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Return the distinct ids in some documents, and [2, ids]: how often each occurs, and in how many of them."""
    tokens = tokens.astype(np.int64) & SCORED - 1
    pairs = np.unique(np.repeat(np.arange(len(lengths)), lengths) << 32 | tokens)
    counts = np.stack([np.bincount(tokens), np.bincount(pairs & 0xFFFFFFFF)])
    ids = np.flatnonzero(counts[0])
    return ids, counts[:, ids]


_load_tokenizer_once = cache(Tokenizer.from_saved)


@cache
def _load_template_once(folder: Path) -> tuple[ChatTemplate, tokenizers.Tokenizer]:
    backend = matching_special_tokens(_load_tokenizer_once(folder).backend)
    return ChatTemplate.model_validate_json((folder / CHAT).read_bytes()), backend


def encode(tokenizer_folder: Path, dtype: str, val_fraction: float, texts: list[str]) -> Encoded:
    """Tokenize a batch of texts and count its tokens. This runs in a worker process."""
    tokenizer = _load_tokenizer_once(tokenizer_folder)
    given = [text for text in texts if text]
    encoded = tokenizer.encode(kept := list(map(mended, given)))
    flawed = sum(map(operator.ne, given, kept)), 0 if tokenizer.lossless else tokenizer.altered(kept, encoded), 0, 0
    # `struct.pack` is the quickest way to turn Python integers into an array.
    packed = [struct.pack(f"{len(ids) + 2}I", tokenizer.bos, *ids, tokenizer.eos) for ids in encoded]
    return _split(len(texts), flawed, zip(kept, packed, strict=True), dtype, val_fraction)


def encode_chats(tokenizer_folder: Path, seq_len: int, val_fraction: float, texts: list[str]) -> Encoded:
    """Do the same for conversations, leaving out those that do not fit in a row or have nothing to score."""
    (template, backend), kept = _load_template_once(tokenizer_folder), []
    surrogates = altered = too_long = unscored = 0
    for given in filter(None, texts):
        ids, scored, rendered = template.encode(backend, *json.loads(text := mended(given)))
        if len(ids) > seq_len:
            too_long += 1
        elif not scored[1:].any():
            unscored += 1
        else:
            surrogates += text != given
            altered += backend.decode(ids, skip_special_tokens=False) != rendered
            kept.append((text, (np.array(ids) + scored * SCORED).astype(np.uint32).tobytes()))
    return _split(len(texts), (surrogates, altered, too_long, unscored), kept, "uint32", val_fraction)


def _split(
    read: int, flawed: tuple[int, ...], kept: Iterable[tuple[str, bytes]], dtype: str, val_fraction: float
) -> Encoded:
    documents: dict[str, list[bytes]] = {split: [] for split in SPLITS}
    hashes: dict[str, list[int]] = {split: [] for split in SPLITS}
    for text, packed in kept:
        # By the text's hash, so that copies of a document land in one split.
        split = "val" if (digest := xxhash.xxh64_intdigest(text.encode())) < val_fraction * 2**64 else "train"
        documents[split].append(packed)
        hashes[split].append(digest)
    tokens = {split: np.frombuffer(b"".join(each), np.uint32).astype(dtype) for split, each in documents.items()}
    lengths: dict[str, Ints] = {split: np.fromiter(map(len, each), np.int64) // 4 for split, each in documents.items()}
    return Encoded(read, flawed, tokens, lengths, hashes, *count_tokens(tokens["train"], lengths["train"]))


@dataclass(frozen=True)
class Stream:
    """Reads one split of a part: its tokens, and the offset at which each document ends."""

    stem: Path
    dtype: str
    tokens: int
    documents: int

    def read(self, start: int, stop: int) -> Ints:
        offset = start * np.dtype(self.dtype).itemsize
        return np.fromfile(self.stem.with_suffix(".tokens"), self.dtype, stop - start, offset=offset)

    def hashes(self) -> NDArray[np.uint64]:
        return np.fromfile(self.stem.with_suffix(".hashes"), np.uint64, self.documents)

    def ends(self, start: int, stop: int) -> Ints:
        """Return the document ends after `start` and up to `stop`, counted from `start`."""
        ends = np.memmap(self.stem.with_suffix(".ends"), np.int64, "r", shape=self.documents)
        first, last = ends.searchsorted([start, stop], "right")
        return np.array(ends[first:last]) - start


class Part:
    """Stores one unit's tokens in append-only files, with a record of how much of them is valid."""

    def __init__(self, folder: Path, dtype: str, vocab_size: int) -> None:
        self.folder = folder
        self.dtype = dtype
        self.read = 0
        self.finished = False
        self.flawed: NDArray[np.int64] = np.zeros(len(FLAWS), np.int64)
        self.sizes: NDArray[np.int64] = np.zeros((len(SPLITS), 2), np.int64)  # tokens and documents of each split
        self.counts: NDArray[np.int64] = np.zeros((2, vocab_size), np.int64)
        if (folder / "progress").exists():
            saved = safetensors.numpy.load((folder / "progress").read_bytes())
            self.read, self.finished = int(saved["state"][0]), bool(saved["state"][1])
            self.sizes, self.counts, self.flawed = (saved[key].copy() for key in ("sizes", "counts", "flawed"))

    @property
    def empty_documents(self) -> int:
        return self.read - int(self.sizes[:, 1].sum() + self.flawed[2:].sum())

    def stream(self, split: str) -> Stream:
        tokens, documents = self.sizes[SPLITS.index(split)].tolist()
        return Stream(self.folder / split, self.dtype, tokens, documents)

    def extend(self, encoded: Iterable[Encoded]) -> Iterator[int]:
        """Append the rest of the unit, and yield each batch's number of tokens."""
        for split, (tokens, documents) in zip(SPLITS, self.sizes, strict=True):
            for kind, size in zip(
                KINDS, (tokens * np.dtype(self.dtype).itemsize, documents * 8, documents * 8), strict=True
            ):
                (self.folder / f"{split}.{kind}").touch()
                os.truncate(self.folder / f"{split}.{kind}", size)
        saved_at = 0.0
        for batch in encoded:
            self._append(batch)
            if time.monotonic() > saved_at + SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()
            yield sum(map(len, batch.tokens.values()))
        self.finished = True
        self._save()

    def _append(self, batch: Encoded) -> None:
        for split, sizes in zip(SPLITS, self.sizes, strict=True):
            ends = sizes[0] + np.cumsum(batch.lengths[split])
            for kind, array in zip(
                KINDS, (batch.tokens[split], ends, np.array(batch.hashes[split], np.uint64)), strict=True
            ):
                with (self.folder / f"{split}.{kind}").open("ab") as file:
                    file.write(array.tobytes())
            sizes += (len(batch.tokens[split]), len(ends))
        self.counts[:, batch.ids] += batch.counts
        self.read += batch.read
        self.flawed += batch.flawed

    def _save(self) -> None:
        for split in SPLITS:
            for kind in KINDS:
                sync(self.folder / f"{split}.{kind}")
        record = {"state": np.array([self.read, self.finished]), "sizes": self.sizes, "counts": self.counts}
        write_file(self.folder / "progress", safetensors.numpy.save(record | {"flawed": self.flawed}))
