"""Defines the data order: a pure function from seed and step to rows that does not depend on the parallel layout.

Changing anything here changes what a resumed run reads.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

MIN_BLOCKS = 1024  # a smaller dataset gets blocks smaller than its shards, down to single rows
WINDOW_BLOCKS = 4
PERIOD = 720_720  # the length of a mixture's pattern; it has many divisors, so that simple weights are met exactly

Ranges = Sequence[tuple[int, int]]  # inclusive (first, last) pairs, in ascending order


def batch_at(step: int, skipped: Ranges) -> int:
    for first, last in skipped:
        if step >= first:
            step += last - first + 1
    return step


def permutation(size: int, *key: int | str) -> NDArray[np.int64]:
    """Return a permutation made by sorting SplitMix64 hashes, as numpy's generators may change between versions."""
    start = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8])
    values = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(values)


class Subset:
    """Holds the first `size` rows of a fixed permutation of a dataset's blocks, so smaller subsets nest in larger."""

    def __init__(self, rows: int, rows_per_shard: int, size: int, seed: int) -> None:
        self.size = size
        self.block = min(rows_per_shard, 1 << (max(1, rows // MIN_BLOCKS).bit_length() - 1))
        # The block with the last row stays last: it alone may be short, or hold padding.
        last = (rows - 1) // self.block
        self._blocks = np.append(permutation(last, "subset", seed), last)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        """Return the dataset's row number for this index in the subset."""
        block, offset = divmod(index, self.block)
        return int(self._blocks[block]) * self.block + offset


class Lanes:
    """Distributes `size` rows over the slots of the global batch, epoch after epoch.

    Each epoch shuffles the blocks and cuts the result into one contiguous lane per slot. A slot reads its lane one
    shuffled window at a time, so it needs few shards at once, and no other slot needs them.
    """

    def __init__(self, size: int, block: int, slots: int, key: tuple[int | str, ...]) -> None:
        self.size, self.block, self.slots, self.key = size, block, slots, key
        self._block_order = lru_cache(4)(self._shuffle_blocks)
        self._shuffle = lru_cache(2 * slots)(permutation)

    def index(self, turn: int, slot: int) -> int:
        """Return the row that `slot` takes on its draw number `turn`, counted from 0."""
        epoch, sample = divmod(turn * self.slots + slot, self.size)
        # An epoch may begin in mid-batch. Lanes are laid out from the slot at which it does, the longer ones first.
        depth, lane = divmod(sample, self.slots)
        shortest, longer = divmod(self.size, self.slots)
        lane_start, lane_size = lane * shortest + min(lane, longer), shortest + (lane < longer)

        window = WINDOW_BLOCKS * self.block
        window_start = depth - depth % window
        shuffle = self._shuffle(min(window, lane_size - window_start), *self.key, epoch, lane, window_start)
        place = lane_start + window_start + int(shuffle[depth % window])

        blocks, starts = self._block_order(epoch)
        at = int(starts.searchsorted(place, "right")) - 1
        return int(blocks[at]) * self.block + place - int(starts[at])

    def _shuffle_blocks(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        blocks = permutation(-(-self.size // self.block), *self.key, epoch)
        sizes = np.minimum(self.block, self.size - blocks * self.block)
        return blocks, np.cumsum(sizes) - sizes


class Order:
    """Decides which source and row each slot takes at each step.

    Every slot follows one evenly spread pattern of sources, each slot a place further on than its neighbour. So each
    batch is mixed by weight, and every slot keeps to its own lane in every source.
    """

    def __init__(
        self, subsets: Sequence[Subset], weights: Sequence[float], slots: int, seed: int, skipped: Ranges = ()
    ) -> None:
        """Step n takes batch n, except that `skipped` batches are left out and the later ones move up."""
        self.slots, self.skipped = slots, skipped
        self.lanes = [
            Lanes(len(subset), subset.block, slots, ("order", seed, source)) for source, subset in enumerate(subsets)
        ]
        period = PERIOD if len(weights) > 1 else 1
        shares = np.maximum(1, np.round(np.array(weights) / sum(weights) * period)).astype(np.int64)
        due = np.concatenate([(np.arange(share) + 0.5) / share for share in shares])
        self._pattern = np.repeat(np.arange(len(shares)), shares)[np.argsort(due, kind="stable")]
        self._positions = [np.flatnonzero(self._pattern == source) for source in range(len(shares))]

    def pick(self, step: int, slot: int) -> tuple[int, int]:
        """Return the source and the index in its subset. Steps count from 1."""
        batch = batch_at(step, self.skipped)
        source = int(self._pattern[(slot + batch - 1) % len(self._pattern)])
        return source, self.lanes[source].index(self._turns(source, slot, batch - 1), slot)

    def usage(self, source: int, steps: int) -> tuple[int, int]:
        """Return how many rows the first `steps` steps draw from a source: the total, and the distinct ones.

        Rows that were skipped in the first epoch count as unseen until the second has ended.
        """
        lanes, batches = self.lanes[source], batch_at(steps, self.skipped)
        turns = [self._turns(source, slot, batches) for slot in range(self.slots)]
        first_epoch = [len(range(slot, lanes.size, self.slots)) for slot in range(self.slots)]
        distinct = sum(map(min, turns, first_epoch))
        if distinct < min(sum(turns), lanes.size):
            # In a mixture one slot can start the second epoch a turn or two before another ends the first.
            spans = list(enumerate(zip(turns, first_epoch, strict=True)))
            unseen = {lanes.index(turn, slot) for slot, (taken, due) in spans for turn in range(taken, due)}
            early = {lanes.index(turn, slot) for slot, (taken, due) in spans for turn in range(due, taken)}
            distinct += len(unseen & early)
        drawn = sum(turns)
        for (first, last), (slot, due) in product(self.skipped, enumerate(first_epoch)):
            if last < batches:
                start, stop = self._turns(source, slot, first - 1), self._turns(source, slot, last)
                drawn -= stop - start
                distinct -= (min(stop, due) - min(start, due)) * (sum(turns) < 2 * lanes.size)
        return drawn, distinct

    def _turns(self, source: int, slot: int, steps: int) -> int:
        """Return how often `slot` draws from `source` in the first `steps` steps."""
        positions = self._positions[source]
        periods, rest = divmod(slot + steps, len(self._pattern))
        periods_before, rest_before = divmod(slot, len(self._pattern))
        remainder = int(positions.searchsorted(rest) - positions.searchsorted(rest_before))
        return (periods - periods_before) * len(positions) + remainder
