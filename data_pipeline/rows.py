"""A row of packed documents: as it is stored, and as the model takes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
NO_LABEL = -1


@dataclass(frozen=True)
class Row:
    """Here a document means its part in this row. Positions past `lengths.sum()` are padding."""

    tokens: Ints  # [T]
    lengths: Ints  # [documents]
    prompts: Ints | None = None  # [documents], the number of leading tokens that are not scored
    labels: Ints | None = None  # [T], in place of the next token; NO_LABEL where there is none

    def documents(self) -> list[Ints]:
        return np.split(self.tokens, np.cumsum(self.lengths))[:-1]

    def expand(self) -> NDArray[np.int32]:
        """[3, T]: tokens, positions and labels. Each padding token is a document of its own."""
        expanded = blank_rows(1, len(self.tokens))[0]
        tokens, positions, labels = expanded
        lengths = self.lengths.astype(np.int64)
        used = int(lengths.sum())
        tokens[:] = self.tokens
        positions[:used] = np.arange(used) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        if self.labels is None:
            labels[:-1] = np.where(positions[1:] > 0, tokens[1:], NO_LABEL)
        else:
            labels[:used] = self.labels[:used]
        if self.prompts is not None:
            labels[:used][positions[:used] + 1 < np.repeat(self.prompts, lengths)] = NO_LABEL
        return expanded


def blank_rows(count: int, seq_len: int) -> NDArray[np.int32]:
    """[count, 3, T] of nothing but padding."""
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
