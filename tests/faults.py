"""A plug-in objective that misbehaves on request. It also has a plain, unsharded matrix, and asks for the embedding
without using it."""

import os
import time
from pathlib import Path

import torch

from megatron_ext.objectives import Linear, Objective, ObjectiveConfig, Term


class Fault(Objective):
    name = "fault"
    reads = ("embedding",)

    class Config(ObjectiveConfig):
        nan_at: list[int] = []
        spike_at: list[int] = []
        raise_at: int = -1
        hang_at: int = -1
        signals: list[tuple[int, int]] = []  # a step, and the signal that this rank then gets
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
        if batch.step == self.config.hang_at:
            time.sleep(1000)
        if self.training and batch.step in dict(self.config.signals):
            os.kill(os.getpid(), dict(self.config.signals)[batch.step])
        if self.log and self.training:
            with Path(self.log).open("a") as file:
                file.write("".join(f"{batch.step} {' '.join(map(str, row))}\n" for row in batch.tokens.tolist()))
        factor = torch.nan if self.training and batch.step in self.config.nan_at else 1
        factor *= 1e4 if batch.step in self.config.spike_at else 1
        return {Term(): factor * self.probe(states.final)[..., 0].square()}


class Drifting(Objective):
    """Its target comes from a sharded matrix that gets no gradient, and that it moves by itself."""

    name = "drifting"

    def __init__(self, config, context):
        super().__init__(config, context)
        self.target = Linear(context.model.dim, context.model.dim, context.group, std=0.5).requires_grad_(False)

    def counts(self, batch):
        return {Term(): batch.labelled()}

    def forward(self, states, batch):
        self.target.weight.data *= 0.99 if self.training else 1
        return {Term(): (states.final - self.target(states.final.detach())).square().mean(-1)}
