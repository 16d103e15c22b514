"""Records what a branch carries over from the runs before it."""

from typing import NamedTuple

from pydantic import BaseModel

from data_pipeline.load.order import Stretch


class Joined(NamedTuple):
    """Says when a branch added an objective. Its warm-up, and Adam's count for its weights, start there."""

    step: int = 0
    updates: int = 0


class Lineage(BaseModel):
    stretches: list[Stretch] = []  # one for each change of the mixture, the batch size or the row length
    joined: dict[str, Joined] = {}

    @property
    def step(self) -> int:
        """Return the step after which the run has had its own data."""
        return self.stretches[-1].last_step if self.stretches else 0

    def tokens_at(self, step: int, step_tokens: int) -> int:
        return (self.stretches[-1].tokens if self.stretches else 0) + (step - self.step) * step_tokens
