"""Rows of packed documents, and the one masking rule."""

from dataclasses import dataclass

import torch
from torch import Tensor

NO_LABEL = -1


def ahead(values: Tensor, distance: int) -> Tensor:
    """Shift [B, T, ...] so that position t holds the value at t + distance.

    The end of the row wraps around; `Batch.reaches` and `Batch.labelled` are false there.
    """
    return values.roll(-distance, dims=1) if distance else values


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [B, T]
    positions: Tensor  # [B, T], from 0 in each document; a padding token is a document of its own
    labels: Tensor  # [B, T], what position t predicts: the next token if that is scored, else NO_LABEL
    step: int = 0  # for objectives that draw something at random once a step

    @classmethod
    def unpack(cls, rows: Tensor, step: int = 0) -> "Batch":
        """Build a batch from packed rows [B, 3, T]."""
        tokens, positions, labels = rows.long().unbind(1)
        return cls(tokens, positions, labels, step)

    def pack(self) -> Tensor:
        return torch.stack([self.tokens, self.positions, self.labels], dim=1).int()

    def reaches(self, distance: int) -> Tensor:
        """Return a mask [B, T] of whether positions t to t + distance lie in one document."""
        return ahead(self.positions, distance) - self.positions == distance

    def labelled(self, distance: int = 0) -> Tensor:
        """Return a mask [B, T] of whether position t + distance lies in t's document and has a label."""
        return self.reaches(distance) & (ahead(self.labels, distance) != NO_LABEL)

    def remaining(self) -> Tensor:
        """Return how many tokens follow each position [B, T] in its document."""
        starts_flipped = (~self.reaches(1)).flip(1)
        columns = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return (columns - (columns * starts_flipped).cummax(1).values).flip(1)

    def padding(self) -> Tensor:
        """Return a mask [B, T] of the tokens that are alone in their document and unlabelled, which no loss counts."""
        return (self.positions == 0) & ~self.reaches(1) & (self.labels == NO_LABEL)

    def flipped(self) -> "Batch":
        """Reverse the rows, as a reverse model reads them. Positions are counted afresh, and prompts are scored."""
        tokens, positions = self.tokens.flip(1), self.remaining().flip(1)
        labels = torch.where(ahead(positions, 1) > 0, ahead(tokens, 1), NO_LABEL)
        return Batch(tokens, positions, labels, self.step)
