"""Clips the gradient by its norm over all ranks, and hands each rank's shards to their update rule."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoint.saving import TensorShard
from ..checkpoint.store import WEIGHT
from ..config.recipe import Optimizer
from .adamw import AdamW
from .buckets import ALIGNMENT, Bucket
from .muon import Muon
from .zero import Role, ShardedModel

Rule = AdamW | Muon
# By `optimizer.name`, what updates the matrices of layers and heads. AdamW always has the other parameters.
OPTIMIZERS: dict[str, type[Rule]] = {"adamw": AdamW, "muon": Muon}


class ShardedOptimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step`. Set `lr` and `max_norm` before it, and read `norm` after it."""

    def __init__(self, model: ShardedModel, settings: Optimizer, clip: float | None) -> None:
        self.model, self.clip = model, clip
        self.lr, self.max_norm, self.norm = settings.lr, math.inf, math.nan
        self.updates = 0  # skipped steps do not count
        by_rule: dict[type[Rule], dict[Bucket, Role]] = {}
        for bucket, role in model.roles.items():
            by_rule.setdefault(OPTIMIZERS[settings.name] if role.hidden_matrix else AdamW, {})[bucket] = role
        self.rules = [rule(model, roles, settings) for rule, roles in by_rule.items()]
        super().__init__([bucket.master for bucket in model.roles], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update the weights, unless the gradient's norm is over `max_norm` or not finite."""
        self.model.finish_gradients()
        gradients: dict[Any, Role] = {bucket.master.grad: role for bucket, role in self.model.roles.items()}
        squares = next(iter(gradients)).new_zeros(1 + len(self.model.clipped_alone), dtype=torch.double)
        for gradient, role in gradients.items():
            if role.copies.rank == 0:
                squares[role.clipping] += _sum_of_squares(gradient)
        norms = [math.sqrt(each) for each in self.model.mesh.world.reduce_(squares)]
        self.norm = math.hypot(*norms)
        if math.isfinite(self.norm) and self.norm <= self.max_norm:
            for number, norm in enumerate(norms):
                ours = [gradient for gradient, role in gradients.items() if role.clipping == number]
                if ours and self.clip and (factor := self.clip / (norm + 1e-6)) < 1:
                    torch._foreach_mul_(ours, factor)
            for rule in self.rules:
                rule.step(self.lr, self.updates)
            self.updates += 1
            self.model.publish()
        self.zero_grad()

    def shards(self, copies: bool) -> Iterator[TensorShard]:
        """Yield views of this rank's weights and moments. Without `copies`, each element is on just one rank."""
        states = {bucket: state for rule in self.rules for bucket, state in rule.state.items()}
        for bucket, role in self.model.roles.items():
            state = {WEIGHT: bucket.master, **{f"{key}/": values for key, values in states[bucket].items()}}
            for kind, shard in state.items() if copies or role.copies.rank == 0 else ():
                for place, offset, view in bucket.boxes(shard):
                    yield TensorShard(kind + place.name, place.full_shape, offset, view)

    def adopt_shards(self, updates: int) -> None:
        """Set Adam's step count and refresh the model's weights, after the views from `shards` were overwritten."""
        self.updates = updates
        self.model.publish()


def _sum_of_squares(shard: torch.Tensor) -> torch.Tensor:
    """Sum in two stages. On a CPU, one norm over millions of elements is off in the fifth digit, by the layout."""
    return torch.linalg.vector_norm(shard.view(-1, ALIGNMENT), dim=1).square().sum()
