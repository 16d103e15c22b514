"""A plug-in objective that misbehaves on request. It also has a plain, unsharded matrix, and asks for the embedding
without using it."""

import os
from pathlib import Path

import torch

from megatron_ext.objectives import Objective, ObjectiveConfig, Term


class Fault(Objective):
    name = "fault"
    reads = ("embedding",)

    class Config(ObjectiveConfig):
        nan_at: list[int] = []
        raise_at: int = -1
        log: str | None = None  # a file for the rows that arrive

    def __init__(self, config, context):
        super().__init__(config, context)
        self.probe = torch.nn.Linear(context.model.dim, 1)
        self.log = config.log if context.group.rank == 0 else None

    def counts(self, batch):
        return {Term(): batch.labelled()}

    def forward(self, states, batch):
        if batch.step == self.config.raise_at:
            raise ZeroDivisionError(f"the first error, on rank {os.environ['RANK']}")
        if self.log and self.training:
            with Path(self.log).open("a") as file:
                file.write("".join(f"{batch.step} {' '.join(map(str, row))}\n" for row in batch.tokens.tolist()))
        factor = torch.nan if self.training and batch.step in self.config.nan_at else 1
        return {Term(): factor * self.probe(states.final)[..., 0].square()}
