"""Defines the data order: a pure function from seed and step to rows that does not depend on the parallel layout.

Changing anything here changes what a resumed run reads.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product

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

    def __init__(self, size: int, block: int, slots: int, key: tuple[int | str, ...], first_epoch: int = 0) -> None:
        self.size, self.block, self.slots, self.key, self.first_epoch = size, block, slots, key, first_epoch
        self._block_order = lru_cache(4)(self._shuffle_blocks)
        self._shuffle = lru_cache(2 * slots)(permutation)

    def index(self, turn: int, slot: int) -> int:
        """Return the row that `slot` takes on its draw number `turn`, counted from 0."""
        epoch, sample = divmod(turn * self.slots + slot + self.first_epoch * self.size, self.size)
        # An epoch may begin in mid-batch. Lanes are laid out from the slot at which it does, the longer ones first.
        depth, lane = divmod(sample, self.slots)
        lane_start, lane_size = _lane(self.size, self.slots, lane)

        window = WINDOW_BLOCKS * self.block
        window_start = depth - depth % window
        shuffle = self._shuffle(min(window, lane_size - window_start), *self.key, epoch, lane, window_start)
        place = lane_start + window_start + int(shuffle[depth % window])

        blocks, starts = self._block_order(epoch)
        at = int(starts.searchsorted(place, "right")) - 1
        return int(blocks[at]) * self.block + place - int(starts[at])

    def next_epoch(self, draws: int) -> tuple[int, int]:
        """Return the first draw, from number `draws` on and over all slots, that begins an epoch, and that epoch."""
        epochs = -(-draws // self.size)
        return epochs * self.size, self.first_epoch + epochs

    def _shuffle_blocks(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        blocks = permutation(-(-self.size // self.block), *self.key, epoch)
        sizes = np.minimum(self.block, self.size - blocks * self.block)
        return blocks, np.cumsum(sizes) - sizes


class ContinuedLanes(Lanes):
    """Goes on where earlier lanes stand, with any number of slots: first their epoch's unread rows, then new epochs."""

    def __init__(self, before: Lanes, turns: Sequence[int], slots: int) -> None:
        """`turns` is how many rows each earlier slot has drawn."""
        self.before, level = before, max(turns)
        # In a mixture, some slots are a turn or two behind. What they still owe comes first.
        self._owed = sorted((turn, slot) for slot, taken in enumerate(turns) for turn in range(taken, level))
        self._first = level * before.slots
        end, epoch = before.next_epoch(self._first)
        self._rest = end - self._first
        super().__init__(before.size, before.block, slots, before.key, epoch)

    def index(self, turn: int, slot: int) -> int:
        if (draw := turn * self.slots + slot - len(self._owed)) < 0:
            return self.before.index(*self._owed[draw])
        if draw >= self._rest:
            return super().index(*divmod(draw - self._rest, self.slots))
        # Join what is left of the earlier lanes end to end, and cut that into ours.
        depth, lane = divmod(draw, self.slots)
        place = _lane(self._rest, self.slots, lane)[0] + depth
        theirs = bisect_right(range(self.before.slots), place, key=self._start_of) - 1
        return self.before.index(self._first // self.before.slots + place - self._start_of(theirs), theirs)

    def next_epoch(self, draws: int) -> tuple[int, int]:
        inherited = len(self._owed) + self._rest
        end, epoch = super().next_epoch(max(0, draws - inherited))
        return inherited + end, epoch

    def _start_of(self, earlier_slot: int) -> int:
        return _lane(self._rest, self.before.slots, earlier_slot)[0]


def _lane(size: int, slots: int, lane: int) -> tuple[int, int]:
    """Return where a lane starts among `size` rows, and its length. The longer lanes come first."""
    shortest, longer = divmod(size, slots)
    return lane * shortest + min(lane, longer), shortest + (lane < longer)


class Pattern:
    """Spreads the sources evenly over a period, by weight. Each slot starts a place further on than its neighbour."""

    def __init__(self, weights: Sequence[float]) -> None:
        period = PERIOD if len(weights) > 1 else 1
        shares = np.maximum(1, np.round(np.array(weights) / sum(weights) * period)).astype(np.int64)
        due = np.concatenate([(np.arange(share) + 0.5) / share for share in shares])
        self._sources = np.repeat(np.arange(len(shares)), shares)[np.argsort(due, kind="stable")]
        self._positions = [np.flatnonzero(self._sources == source) for source in range(len(shares))]

    def source(self, slot: int, batches: int) -> int:
        """Return the source that `slot` draws from after that many batches."""
        return int(self._sources[(slot + batches) % len(self._sources)])

    def turns(self, source: int, slot: int, batches: int) -> int:
        """Return how often `slot` draws from `source` in the first `batches`."""
        positions = self._positions[source]
        periods, rest = divmod(slot + batches, len(self._sources))
        periods_before, rest_before = divmod(slot, len(self._sources))
        remainder = int(positions.searchsorted(rest) - positions.searchsorted(rest_before))
        return (periods - periods_before) * len(positions) + remainder


@dataclass(frozen=True)
class Stretch:
    """Describes the steps that were taken with one mixture and batch size, up to a branch that changed them."""

    last_step: int
    tokens: int  # up to that step, from the first
    slots: int
    seq_len: int
    sources: list[str]  # each one's key
    shares: list[float]

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.shares)


class Order:
    """Decides which source and row each slot takes at each step.

    Every slot follows one pattern of sources, so each batch is mixed by weight, and keeps to its own lane in each.
    """

    def __init__(
        self,
        subsets: Sequence[Subset],
        weights: Sequence[float],
        slots: int,
        seed: int,
        skipped: Ranges = (),
        earlier: Sequence[Stretch] = (),
        keys: Sequence[str] = (),
    ) -> None:
        """Step n takes batch n, except that `skipped` batches are left out and the later ones move up.

        The steps follow the `earlier` stretches. A source whose key is in one of those goes on from its place there.
        """
        self.slots, self.skipped, self._pattern = slots, skipped, Pattern(weights)
        edges = [0, *(batch_at(each.last_step, skipped) for each in earlier)]
        self._start = edges[-1]
        self.lanes: list[Lanes] = []
        self._inherited = [0] * len(subsets)  # rows drawn in the earlier stretches
        for source, subset in enumerate(subsets):
            lanes, turns = None, list[int]()
            for stretch, (start, stop) in zip(earlier, pairwise(edges), strict=True):
                if keys[source] in stretch.sources:
                    number = stretch.sources.index(keys[source])
                    lanes = _lanes_after(lanes, turns, subset, stretch.slots, ("order", seed, number))
                    turns = [stretch.pattern.turns(number, slot, stop - start) for slot in range(stretch.slots)]
                    left_out = self._skipped(stretch.pattern, number, stretch.slots, start, stop)
                    self._inherited[source] += sum(turns) - sum(len(draws) for _, draws in left_out)
            self.lanes.append(_lanes_after(lanes, turns, subset, slots, ("order", seed, source)))

    def pick(self, step: int, slot: int) -> tuple[int, int]:
        """Return the source and the index in its subset. Steps count from 1."""
        batches = batch_at(step, self.skipped) - 1 - self._start
        source = self._pattern.source(slot, batches)
        return source, self.lanes[source].index(self._pattern.turns(source, slot, batches), slot)

    def usage(self, source: int, steps: int) -> tuple[int, int]:
        """Return how many rows the first `steps` steps draw from a source: the total, and the distinct ones.

        Rows that were skipped in the first epoch count as unseen until the second has ended.
        """
        lanes, batches = self.lanes[source], batch_at(steps, self.skipped)
        turns = [self._pattern.turns(source, slot, batches - self._start) for slot in range(self.slots)]
        skipped = list(self._skipped(self._pattern, source, self.slots, self._start, batches))
        drawn = self._inherited[source] + sum(turns) - sum(len(draws) for _, draws in skipped)
        if self._inherited[source]:
            return drawn, min(drawn, lanes.size)
        first_epoch = [len(range(slot, lanes.size, self.slots)) for slot in range(self.slots)]
        distinct = sum(map(min, turns, first_epoch))
        if distinct < min(sum(turns), lanes.size):
            # In a mixture one slot can start the second epoch a turn or two before another ends the first.
            spans = list(enumerate(zip(turns, first_epoch, strict=True)))
            unseen = {lanes.index(turn, slot) for slot, (taken, due) in spans for turn in range(taken, due)}
            early = {lanes.index(turn, slot) for slot, (taken, due) in spans for turn in range(due, taken)}
            distinct += len(unseen & early)
        if sum(turns) < 2 * lanes.size:
            distinct -= sum(len(range(draws.start, min(draws.stop, first_epoch[slot]))) for slot, draws in skipped)
        return drawn, distinct

    def _skipped(self, pattern: Pattern, source: int, slots: int, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """Yield each slot's turns at a source that were skipped, in a stretch of batches after `start` to `stop`."""
        for (first, last), slot in product(self.skipped, range(slots)):
            if start < first and last < stop:
                yield slot, range(*(pattern.turns(source, slot, each - start) for each in (first - 1, last)))


def _lanes_after(
    before: Lanes | None, turns: list[int], subset: Subset, slots: int, key: tuple[int | str, ...]
) -> Lanes:
    return ContinuedLanes(before, turns, slots) if before else Lanes(len(subset), subset.block, slots, key)
