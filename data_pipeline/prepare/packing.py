"""Plans and writes a split's shards: text is cut wherever a row ends, and conversations are kept whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..rows import NO_LABEL, Ints, Row, pack
from ..writing import write_rows
from .parts import SCORED, Stream

READ_TOKENS = 1 << 20
OPEN_ROWS = 32  # that a conversation may still go into


@dataclass(frozen=True)
class TextShard:
    """A fixed range of the joined token stream, in which a document may go on in the next row."""

    folder: Path
    number: int
    seq_len: int
    padding: int
    ranges: list[tuple[Stream, int, int]]

    def ends(self) -> Ints:
        """Return the offsets at which documents end, followed by the shard's length."""
        ends, offset = [], 0
        for stream, start, stop in self.ranges:
            ends.append(stream.ends(start, stop) + offset)
            offset += stop - start
        return np.concatenate([*ends, [offset]])

    def tokens(self, start: int, stop: int) -> Ints:
        pieces = []
        for stream, first, last in self.ranges:
            if start < last - first and stop > 0:
                pieces.append(stream.read(first + max(0, start), min(last, first + stop)))
            start, stop = start - (last - first), stop - (last - first)
        return np.concatenate(pieces)

    @property
    def rows(self) -> int:
        return -(-sum(stop - start for _, start, stop in self.ranges) // self.seq_len)

    def labels(self) -> Ints:
        """Return how many labels each document's part in a row has."""
        ends = self.ends()
        return np.diff(np.union1d(ends, np.arange(0, ends[-1], self.seq_len))) - 1

    def write(self) -> None:
        ends, stride = self.ends(), self.seq_len * max(1, READ_TOKENS // self.seq_len)
        rows = (
            row
            for start in range(0, ends[-1], stride)
            for row in pack(self.tokens(start, start + stride), ends - start, self.seq_len, self.padding)
        )
        write_rows(self.folder, self.number, self.rows, rows, self.ranges[0][0].dtype)


def text_shards(folder: Path, streams: list[Stream], seq_len: int, shard_rows: int, padding: int) -> list[TextShard]:
    shards: list[TextShard] = []
    room = 0
    for stream in streams:
        start = 0
        while start < stream.tokens:
            if not room:
                shards.append(TextShard(folder, len(shards), seq_len, padding, []))
                room = shard_rows * seq_len
            taken = min(room, stream.tokens - start)
            shards[-1].ranges.append((stream, start, start + taken))
            start, room = start + taken, room - taken
    return shards


@dataclass(frozen=True)
class ChatShard:
    folder: Path
    number: int
    seq_len: int
    padding: int
    dtype: str
    streams: list[Stream]
    places: Ints  # [conversations, 4], by row: each one's row, stream, start and stop

    @property
    def rows(self) -> int:
        return int(self.places[-1, 0] - self.places[0, 0]) + 1

    def labels(self) -> Ints:
        """Return how many labels each conversation has."""
        return np.array([(each[1:] >= SCORED).sum() for row in self._conversations() for each in row])

    def write(self) -> None:
        write_rows(self.folder, self.number, self.rows, map(self._row, self._conversations()), self.dtype)

    def _conversations(self) -> Iterator[list[Ints]]:
        for row in np.split(self.places[:, 1:], np.flatnonzero(np.diff(self.places[:, 0])) + 1):
            yield [self.streams[stream].read(start, stop).astype(np.int64) for stream, start, stop in row.tolist()]

    def _row(self, conversations: list[Ints]) -> Row:
        joined, lengths = np.concatenate(conversations), np.array(list(map(len, conversations)))
        tokens, labels = np.full(self.seq_len, self.padding), np.full(self.seq_len, NO_LABEL)
        tokens[: len(joined)] = joined % SCORED
        labels[: len(joined) - 1] = np.where(joined[1:] >= SCORED, joined[1:] - SCORED, NO_LABEL)
        labels[np.cumsum(lengths) - 1] = NO_LABEL
        return Row(tokens, lengths, labels=labels)


def chat_shards(
    folder: Path, streams: list[Stream], seq_len: int, shard_rows: int, padding: int, dtype: str
) -> list[ChatShard]:
    edges = {n: np.append(0, each.ends(0, each.tokens)) for n, each in enumerate(streams) if each.documents}
    if not edges:
        return []
    spans = np.concatenate([np.stack([np.full(len(e) - 1, n), e[:-1], e[1:]], axis=1) for n, e in edges.items()])
    rows = np.array(list(best_fit((spans[:, 2] - spans[:, 1]).tolist(), seq_len)))
    places = np.column_stack([rows, spans])[np.argsort(rows, kind="stable")]
    cuts = places[:, 0].searchsorted(range(0, rows.max() + 1 + shard_rows, shard_rows))
    return [
        ChatShard(folder, number, seq_len, padding, dtype, streams, places[start:stop])
        for number, (start, stop) in enumerate(pairwise(cuts))
    ]


def best_fit(lengths: list[int], seq_len: int) -> Iterator[int]:
    """Yield each conversation's row: of those that are open, the fullest that has room for it."""
    room: dict[int, int] = {}
    rows = 0
    for length in lengths:
        row = min((each for each in room if room[each] >= length), key=room.__getitem__, default=rows)
        if row == rows:
            if len(room) == OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            room[row], rows = seq_len, rows + 1
        room[row] -= length
        yield row


Shard = TextShard | ChatShard
