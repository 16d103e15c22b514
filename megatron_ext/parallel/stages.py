"""Which stages each pipeline rank runs, and which layers each stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Route:
    """One rank's place in the pipeline. A folded one, as DualPipeV's is, passes every rank twice: out and back."""

    rank: int = 0
    ranks: int = 1
    folded: bool = False

    @property
    def stages(self) -> int:
        return self.ranks * (1 + self.folded)

    @property
    def ours(self) -> list[int]:
        return [stage for stage in range(self.stages) if self.rank_of(stage) == self.rank]

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def last(self) -> bool:
        return self.rank == self.rank_of(self.stages - 1)

    def rank_of(self, stage: int) -> int:
        return min(stage, self.stages - 1 - stage) if self.folded else stage


@dataclass(frozen=True)
class Split:
    """By stage."""

    student: list[range]
    teacher: list[range]


@dataclass(frozen=True)
class Cost:
    """FLOPs for one token of a training step."""

    layers: int
    layer: float
    losses: float  # the head and the objectives
    teacher_layers: int = 0
    teacher_layer: float = 0

    @property
    def total(self) -> float:
        return self.layers * self.layer + self.losses + self.teacher_layers * self.teacher_layer

    def by_rank(self, split: Split, route: Route) -> list[float]:
        loads = [0.0] * route.ranks
        loads[route.rank_of(route.stages - 1)] = self.losses
        for stage, (student, teacher) in enumerate(zip(split.student, split.teacher, strict=True)):
            loads[route.rank_of(stage)] += len(student) * self.layer + len(teacher) * self.teacher_layer
        return loads

    def split(self, route: Route, given: Sequence[int] | None = None) -> Split:
        """Each layer in turn goes to the rank with the least work. The teacher's, which cost less, then fill the gaps.

        `given` is each stage's number of the student's layers; else each has one at least.
        """
        student, teacher = list(given or [1] * route.stages), [0] * route.stages
        # Until the student's layers are dealt, the teacher's count as spread evenly, which changes no choice.
        for counts, total in ((student, self.layers), (teacher, self.teacher_layers)):
            while sum(counts) < total:
                loads = self.by_rank(Split(_ranges(student), _ranges(teacher)), route)
                counts[min(range(route.stages), key=lambda stage: (loads[route.rank_of(stage)], counts[stage]))] += 1
        return Split(_ranges(student), _ranges(teacher))


def _ranges(counts: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
