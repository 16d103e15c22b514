"""Splits a model's layers over the pipeline's stages by their FLOPs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..config.layout import PipelineLayout


@dataclass(frozen=True)
class LayerSplit:
    """Lists the layers on each pipeline stage: the student's and, by name, those of each encoder beside it."""

    student: list[range]
    encoders: Mapping[str, list[range]] = field(default_factory=dict)


class Stack(NamedTuple):
    layers: int
    layer: float  # the FLOPs of one


@dataclass(frozen=True)
class FlopCounts:
    """FLOPs for one token of a training step."""

    layers: int
    layer: float
    losses: float  # the head and the objectives
    encoders: Mapping[str, Stack] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return self.layers * self.layer + self.losses + sum(map(self.of_encoder, self.encoders))

    def of_encoder(self, name: str) -> float:
        return self.encoders[name].layers * self.encoders[name].layer

    def by_rank(self, split: LayerSplit, pipeline: PipelineLayout) -> list[float]:
        loads = [0.0] * pipeline.ranks
        loads[pipeline.rank_of(pipeline.stages - 1)] = self.losses
        for stage, student in enumerate(split.student):
            beside = sum(len(ranges[stage]) * self.encoders[name].layer for name, ranges in split.encoders.items())
            loads[pipeline.rank_of(stage)] += len(student) * self.layer + beside
        return loads

    def split(self, pipeline: PipelineLayout, given: Sequence[int] | None = None) -> LayerSplit:
        """Give each layer in turn to the rank with the least work. The encoders' then fill the gaps, the cheapest last.

        `given` is each stage's number of the student's layers; else each has one at least.
        """
        student = list(given or [1] * pipeline.stages)
        encoders = {name: [0] * pipeline.stages for name in self.encoders}

        def so_far() -> LayerSplit:
            return LayerSplit(_ranges(student), {name: _ranges(counts) for name, counts in encoders.items()})

        by_cost = sorted(self.encoders.items(), key=lambda item: -item[1].layer)
        # Layers that are yet to be dealt count as spread evenly, which changes no choice.
        for counts, total in [(student, self.layers), *((encoders[name], each.layers) for name, each in by_cost)]:
            while sum(counts) < total:
                loads = self.by_rank(so_far(), pipeline)
                least = min(range(pipeline.stages), key=lambda stage: (loads[pipeline.rank_of(stage)], counts[stage]))
                counts[least] += 1
        return so_far()


def _ranges(counts: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
