"""Reads and prefetches one data-parallel rank's slots of each global batch."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..rows import Row, blank_rows, expand
from .mixture import Mixture
from .order import Order
from .shards import Shards

LOOK_AHEAD = 32  # steps whose remote shards are fetched in advance


@dataclass(frozen=True)
class Rows:
    ints: NDArray[np.int32]  # [rows, 3, T]: tokens, positions and labels
    states: NDArray[np.float16] | None  # [rows, T, teacher's width], if they are stored


class Loader:
    def __init__(self, mixture: Mixture, order: Order, slots: range, last_step: int, state_dim: int = 0) -> None:
        """`state_dim` is the width of the stored teacher states, where the sources have them."""
        self.mixture, self.order, self.slots = mixture, order, slots
        self.last_step, self.state_dim = last_step, state_dim
        self._shards = cache(self._open_shards)
        self._states = cache(self._open_states)
        self._threads = ThreadPoolExecutor(2)
        self._next: tuple[int, Future[Rows]] | None = None
        self._fetching: Future[None] | None = None

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def train(self, step: int) -> Rows:
        rows = self._next[1].result() if self._next and self._next[0] == step else self._read_step(step)
        if step < self.last_step:
            self._next = (step + 1, self._threads.submit(self._read_step, step + 1))
            remote = any(source.dataset.cache for source in self.mixture.sources)
            if remote and (self._fetching is None or self._fetching.done()):
                # A download that fails here is tried again, and reported, when its rows are due.
                self._fetching = self._threads.submit(self._prefetch_shards, step + 1)
        return rows

    def validation(self, source: int, batch: int) -> Rows:
        """Return this rank's slots of a source's validation batch number `batch`. Blank rows pad the last batch."""
        indexes = (batch * self.order.slots + slot for slot in self.slots)
        available = len(self.mixture.sources[source].val)
        return self.read("val", [(source, index) if index < available else None for index in indexes])

    def read(self, split: str, picks: Sequence[tuple[int, int] | None]) -> Rows:
        """Read one row per pick: a source, and an index among the rows that the run uses of that source."""
        seq_len = self.mixture.seq_len
        ints = blank_rows(len(picks), seq_len)
        states = np.zeros((len(picks), seq_len, self.state_dim), np.float16) if self.state_dim else None
        rows = {}
        for position, pick in enumerate(picks):
            if pick is not None:
                source, index = pick
                row = self.mixture.sources[source].rows(split)[index]
                rows[position] = Row(**self._shards(source, split)[row])
                if states is not None:
                    states[position] = self._states(source, split)[index]["states"]
        if rows:
            ints[list(rows)] = expand(list(rows.values()))
        return Rows(ints, states)

    def _read_step(self, step: int) -> Rows:
        return self.read("train", [self.order.pick(step, slot) for slot in self.slots])

    def _prefetch_shards(self, first: int) -> None:
        wanted: set[tuple[int, int]] = set()
        size = 0
        for step in range(first, min(first + LOOK_AHEAD, self.last_step + 1)):
            for source, index in (self.order.pick(step, slot) for slot in self.slots):
                shards = self._shards(source, "train")
                shard = shards.shard_of(self.mixture.sources[source].train[index])
                if shards.cache is None or (source, shard) in wanted:
                    continue
                wanted.add((source, shard))
                size += shards.size_of(shard)
                if size > shards.cache.limit // 2:  # fetching more would evict shards that are needed sooner
                    return
                shards.fetch(shard)

    def _open_shards(self, source: int, split: str) -> Shards:
        return self.mixture.sources[source].dataset.shards(split)

    def _open_states(self, source: int, split: str) -> Shards:
        folders = self.mixture.sources[source].states
        assert folders is not None
        return Shards(str(folders[split]), (folders[split] / "index.json").read_bytes())
