"""Says which pipeline stages each rank runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PipelineLayout:
    """Locates a rank in the pipeline. A V-shaped pipeline (DualPipeV) passes every rank twice: out and back."""

    rank: int = 0
    ranks: int = 1
    v_shaped: bool = False

    @property
    def stages(self) -> int:
        return self.ranks * (1 + self.v_shaped)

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
        return min(stage, self.stages - 1 - stage) if self.v_shaped else stage
