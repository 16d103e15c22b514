"""Finds the documents whose text came before, by its 64-bit hash, and writes token streams without them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..rows import Ints
from .parts import Stream, count_tokens

PASS_DOCUMENTS = 1 << 26  # sorting that many takes about 3 GB
CHUNK_TOKENS = 1 << 24


def find_repeats(streams: list[Stream]) -> list[NDArray[np.bool_]]:
    """Mark, for each stream, the documents that repeat an earlier one of any stream."""
    starts = np.cumsum([0, *(stream.documents for stream in streams)])
    repeated, passes = np.ones(starts[-1], bool), -(-int(starts[-1]) // PASS_DOCUMENTS)
    for share in range(passes):
        places, hashes = [], []
        for stream, start in zip(streams, starts, strict=False):
            ours = np.flatnonzero((every := stream.hashes()) % np.uint64(passes) == share)
            places.append(ours + start)
            hashes.append(every[ours])
        repeated[np.concatenate(places)[np.unique(np.concatenate(hashes), return_index=True)[1]]] = False
    return np.split(repeated, starts[1:-1])


def without(vocab_size: int, task: tuple[Stream, NDArray[np.bool_]]) -> tuple[Stream, Ints]:
    """Copy a stream without the marked documents. Also return their counts [2, V]. This runs in a worker process."""
    stream, dropped = task
    counts = np.zeros((2, vocab_size), np.int64)
    if not dropped.any():
        return stream, counts
    edges, stem = np.append(0, stream.ends(0, stream.tokens)), Path(f"{stream.stem}-unique")
    lengths, first = np.diff(edges), 0
    with stem.with_suffix(".tokens").open("wb") as file:
        while first < stream.documents:
            last = min(stream.documents, int(edges.searchsorted(edges[first] + CHUNK_TOKENS)))
            tokens, ours = stream.read(edges[first], edges[last]), slice(first, last)
            gone = np.repeat(dropped[ours], lengths[ours])
            file.write(tokens[~gone].tobytes())
            ids, found = count_tokens(tokens[gone], lengths[ours][dropped[ours]])
            counts[:, ids] += found
            first = last
    stem.with_suffix(".ends").write_bytes(np.cumsum(kept := lengths[~dropped]).tobytes())
    return Stream(stem, stream.dtype, int(kept.sum()), len(kept)), counts
