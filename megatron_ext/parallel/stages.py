"""Splits a model's layers over the pipeline's stages by their FLOPs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..config.layout import PipelineLayout


@dataclass(frozen=True)
class LayerSplit:
    """Lists the student's and the teacher's layers on each pipeline stage."""

    student: list[range]
    teacher: list[range]


@dataclass(frozen=True)
class FlopCounts:
    """FLOPs for one token of a training step."""

    layers: int
    layer: float
    losses: float  # the head and the objectives
    teacher_layers: int = 0
    teacher_layer: float = 0

    @property
    def total(self) -> float:
        return self.layers * self.layer + self.losses + self.teacher_layers * self.teacher_layer

    def by_rank(self, split: LayerSplit, pipeline: PipelineLayout) -> list[float]:
        loads = [0.0] * pipeline.ranks
        loads[pipeline.rank_of(pipeline.stages - 1)] = self.losses
        for stage, (student, teacher) in enumerate(zip(split.student, split.teacher, strict=True)):
            loads[pipeline.rank_of(stage)] += len(student) * self.layer + len(teacher) * self.teacher_layer
        return loads

    def split(self, pipeline: PipelineLayout, given: Sequence[int] | None = None) -> LayerSplit:
        """Give each layer in turn to the rank with the least work. The teacher's, which cost less, then fill the gaps.

        `given` is each stage's number of the student's layers; else each has one at least.
        """
        student, teacher = list(given or [1] * pipeline.stages), [0] * pipeline.stages
        # Until the student's layers are dealt, the teacher's count as spread evenly, which changes no choice.
        for counts, total in ((student, self.layers), (teacher, self.teacher_layers)):
            while sum(counts) < total:
                loads = self.by_rank(LayerSplit(_ranges(student), _ranges(teacher)), pipeline)
                least = min(range(pipeline.stages), key=lambda stage: (loads[pipeline.rank_of(stage)], counts[stage]))
                counts[least] += 1
        return LayerSplit(_ranges(student), _ranges(teacher))


def _ranges(counts: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
