"""Replays the ranks' recorded events together, to find what each waits for.

Traffic is hidden only as far as compute runs between its start and its wait.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.recipe import Parallel
from ..parallel.dealing import deal
from .tracing import Collective, Compute, Event

Floats = NDArray[np.float64]
_TRAFFIC = ("tensor_parallel_traffic", "data_parallel_traffic", "pipeline_traffic")
PARTS = ("matmuls", "attention", "elementwise", "optimizer", *_TRAFFIC, "bubble", "slowest_replica")
# Web text: log-normal lengths. A kernel works in tiles, so a document costs as if it were somewhat longer.
MEDIAN_DOCUMENT, DOCUMENT_SIGMA, SHORTEST_DOCUMENT, TILE = 620, 1.03, 20, 256
SAMPLED_STEPS = 16


@cache
def attention_shares(rows: int, seq_len: int, replicas: int, micro_batch: int, whole_rows: bool, dealt: bool) -> Floats:
    """Draw each micro-batch's attention over that of one document a row: [steps, replicas, micro-batches]."""
    tokens = SAMPLED_STEPS * rows * seq_len
    cuts = np.arange(0, tokens + 1, seq_len)
    if not whole_rows:
        drawn = np.random.default_rng(0).lognormal(np.log(MEDIAN_DOCUMENT), DOCUMENT_SIGMA, tokens // MEDIAN_DOCUMENT)
        ends = np.maximum(SHORTEST_DOCUMENT, drawn).astype(int).cumsum()
        cuts = np.union1d(cuts, ends[ends < tokens])
    lengths = np.diff(cuts)
    costs = np.bincount(cuts[:-1] // seq_len, lengths * (lengths + TILE) / seq_len**2).reshape(SAMPLED_STEPS, rows)
    hands = np.stack([step[deal(step, replicas)] for step in costs]) if dealt else costs
    return hands.reshape(SAMPLED_STEPS, replicas, -1, micro_batch).mean(-1)


def group_name(ranks: Sequence[int], layout: Parallel) -> str:
    """Name a group by the ways in which its ranks differ."""
    places = np.unravel_index(ranks, (layout.replicas, layout.pp, layout.tp))
    axes = [name for name, place in zip(("data", "pipeline", "tensor"), places, strict=True) if np.ptp(place)]
    return "+".join(axes)


def seconds_by_part(traces: Sequence[list[Event]], layout: Parallel, shares: Floats) -> dict[str, float]:
    """Split a step's seconds, from one trace for each pipeline rank. Each part is the mean over those ranks."""
    even = _Timeline(traces, layout, np.full((1, 1, shares.shape[-1]), shares.mean()))
    parts = {part: float(even.spent[part]) / len(traces) for part in PARTS}
    parts["slowest_replica"] = max(0.0, _Timeline(traces, layout, shares).seconds - even.seconds)
    return parts


class _Timeline:
    """Each pipeline rank has a clock for every sampled step and every replica."""

    def __init__(self, traces: Sequence[list[Event]], layout: Parallel, shares: Floats) -> None:
        self.layout, self.shares = layout, shares
        self.spent: dict[str, float] = defaultdict(float)
        self.clocks = [np.zeros(shares.shape[:2]) for _ in traces]
        self._groups = cache(self._group)
        # By channel and pipeline rank, each collective with the time of its start. Its place there finds its peers'.
        self._started: dict[tuple[Any, int], list[tuple[Collective, Floats]]] = defaultdict(list)
        self._ended: dict[Any, list[Floats]] = defaultdict(list)
        running = {rank: self._play(rank, events) for rank, events in enumerate(traces)}
        while running:
            before = len(running), sum(map(len, self._started.values()))
            running = {rank: replay for rank, replay in running.items() if next(replay, False)}
            assert before != (len(running), sum(map(len, self._started.values()))), "the ranks wait for each other"
        self.seconds = float(np.max(self.clocks, axis=(0, 2)).mean())
        self.spent["bubble"] += sum(self.seconds - clock.mean() for clock in self.clocks)

    def _play(self, rank: int, events: list[Event]) -> Iterator[bool]:
        """Replay a rank's events, and yield whenever it waits for a rank that is behind."""
        places: dict[Collective, tuple[Any, int]] = {}
        for event in events:
            if isinstance(event, Compute):
                seconds = event.seconds * (1 if event.micro_batch is None else self.shares[..., event.micro_batch])
                self.clocks[rank] = self.clocks[rank] + seconds
                self.spent[event.part] += float(np.mean(seconds))
            elif isinstance(event, Collective):
                name, stages = self._groups(event.ranks)
                # Each direction between two stages is a channel of its own.
                sender = {"send": rank, "recv": sum(stages) - rank}.get(event.kind)
                started = self._started[channel := (name, stages, sender), rank]
                places[event] = channel, len(started)
                started.append((event, self.clocks[rank]))
            else:
                channel, number = places[event.collective]
                while any(len(self._started[channel, stage]) <= number for stage in channel[1]):
                    yield True
                self._wait(rank, event.collective, self._end(channel, number))

    def _end(self, channel: Any, number: int) -> Floats:
        """Return when a collective ends. A channel runs one at a time, once its last rank has started it."""
        ended, (name, stages, _) = self._ended[channel], channel
        while len(ended) <= number:
            calls, starts = zip(*(self._started[channel, stage][len(ended)] for stage in stages), strict=True)
            assert len({(call.bytes, call.dtype) for call in calls}) == 1, f"the ranks disagree: {calls}"
            start = np.max([*starts, *ended[-1:]], axis=0)
            start = np.broadcast_to(start.max(1, keepdims=True), start.shape) if "data" in name else start
            ended.append(start + calls[0].seconds)
        return ended[number]

    def _wait(self, rank: int, collective: Collective, end: Floats) -> None:
        name = self._groups(collective.ranks)[0]
        waited = float(np.maximum(0, end - self.clocks[rank]).mean())
        self.clocks[rank] = np.maximum(self.clocks[rank], end)
        idle = max(0, waited - collective.seconds) if "pipeline" in name else 0
        axis = "data_parallel" if "data" in name else "pipeline" if "pipeline" in name else "tensor_parallel"
        self.spent["bubble"] += idle
        self.spent[f"{axis}_traffic"] += waited - idle

    def _group(self, ranks: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
        stages = {rank // self.layout.tp % self.layout.pp for rank in ranks}
        return group_name(ranks, self.layout), tuple(sorted(stages))
