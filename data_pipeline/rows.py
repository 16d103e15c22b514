"""Converts rows of packed documents from their stored form to the model's input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
NO_LABEL = -1


@dataclass(frozen=True)
class Row:
    """Holds a stored row. A document here is its part in this row. Positions past `lengths.sum()` are padding."""

    tokens: Ints  # [T]
    lengths: Ints  # [documents]
    prompts: Ints | None = None  # [documents], the number of leading tokens that are not scored
    labels: Ints | None = None  # [T], in place of the next token; NO_LABEL where there is none

    def documents(self) -> list[Ints]:
        return np.split(self.tokens, np.cumsum(self.lengths))[:-1]


def expand(rows: Sequence[Row]) -> NDArray[np.int32]:
    """Return tokens, positions and labels as [rows, 3, T]. Each padding token is a document of its own.

    All rows are expanded together, since for short rows numpy's call overhead exceeds the work itself.
    """
    expanded = blank_rows(len(rows), len(rows[0].tokens))
    tokens, positions, labels = expanded.swapaxes(0, 1)
    tokens[:] = [row.tokens for row in rows]
    lengths = np.concatenate([row.lengths for row in rows], dtype=np.int64)
    prompts = np.concatenate([np.zeros_like(row.lengths) if row.prompts is None else row.prompts for row in rows])
    filled = np.arange(tokens.shape[1]) < np.array([[row.lengths.sum()] for row in rows])
    positions[filled] = within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    labels[:, :-1] = np.where(positions[:, 1:] > 0, tokens[:, 1:], NO_LABEL)
    for place, row in enumerate(rows):
        if row.labels is not None:
            labels[place] = row.labels
    scored = filled.copy()
    scored[filled] = within + 1 >= np.repeat(prompts, lengths)
    labels[~scored] = NO_LABEL
    return expanded


def blank_rows(count: int, seq_len: int) -> NDArray[np.int32]:
    """Return [count, 3, T] rows that hold only padding."""
    rows = np.zeros((count, 3, seq_len), np.int32)
    rows[:, 2] = NO_LABEL
    return rows


def pack(tokens: Ints, ends: Ints, seq_len: int, padding: int) -> Iterator[Row]:
    """Cut a stretch of the token stream into rows. `ends` are the offsets in it at which documents end."""
    for start in range(0, len(tokens), seq_len):
        stop = min(start + seq_len, len(tokens))
        inside = ends[ends.searchsorted(start, "right") : ends.searchsorted(stop, "left")]
        edges = np.concatenate(([start], inside, [stop]))
        row = tokens[start:stop]
        if len(row) < seq_len:
            row = np.pad(row, (0, seq_len - len(row)), constant_values=padding)
        yield Row(row, edges[1:] - edges[:-1])
