"""AdamW on each rank's shards, with the gradient clipped by its norm over the whole model."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoint.saving import TensorShard
from ..checkpoint.store import WEIGHT
from ..config.recipe import Optimizer
from .buckets import ALIGNMENT
from .zero import Role, ShardedModel

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedOptimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step`. Set `lr` and `max_norm` before it, and read `norm` after it."""

    def __init__(self, model: ShardedModel, settings: Optimizer, clip: float | None, backend: str) -> None:
        self.model, self.clip = model, clip
        self.lr, self.max_norm, self.norm = settings.lr, math.inf, math.nan
        self.updates = 0  # skipped steps do not count
        groups = [
            {"params": masters, "weight_decay": settings.weight_decay * decays}
            for decays in (True, False)
            if (masters := [bucket.master for bucket, role in model.roles.items() if role.decays == decays])
        ]
        self.adam: torch.optim.Optimizer
        if backend == "apex":
            from apex.optimizers import FusedAdam

            self.adam = FusedAdam(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, adam_w_mode=True)
        else:
            self.adam = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)
            for group in self.adam.param_groups:
                group["fused"] = True  # as an argument, it is refused on the meta device
        for bucket in model.roles:  # Adam would create its state late, and a resume needs it now
            moments = {key: torch.zeros_like(bucket.master) for key in MOMENTS}
            self.adam.state[bucket.master] = {"step": bucket.master.new_zeros(()), **moments}
        super().__init__([{"params": group["params"]} for group in groups], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update the weights, unless the gradient's norm is over `max_norm` or not finite."""
        self.model.finish_gradients()
        gradients: dict[Any, Role] = {bucket.master.grad: role for bucket, role in self.model.roles.items()}
        squares = [_sum_of_squares(gradient) for gradient, role in gradients.items() if role.copies.rank == 0]
        total = torch.stack(squares).double().sum() if squares else next(iter(gradients)).new_zeros(()).double()
        self.norm = math.sqrt(self.model.mesh.world.reduce_(total))
        if math.isfinite(self.norm) and self.norm <= self.max_norm:
            if self.clip and (factor := self.clip / (self.norm + 1e-6)) < 1:
                torch._foreach_mul_(list(gradients), factor)
            for group in self.adam.param_groups:
                group.update(lr=self.lr, step=self.updates)  # apex keeps its count in the group
            self.adam.step()
            self.updates += 1
            self.model.publish()
        self.zero_grad()

    def shards(self, copies: bool) -> Iterator[TensorShard]:
        """Yield views of this rank's weights and moments. Without `copies`, each element is on just one rank."""
        for bucket, role in self.model.roles.items():
            state = {WEIGHT: bucket.master, **{f"{key}/": self.adam.state[bucket.master][key] for key in MOMENTS}}
            for kind, shard in state.items() if copies or role.copies.rank == 0 else ():
                for place, offset, view in bucket.boxes(shard):
                    yield TensorShard(kind + place.name, place.full_shape, offset, view)

    def adopt_shards(self, updates: int) -> None:
        """Set Adam's step count and refresh the model's weights, after the views from `shards` were overwritten."""
        self.updates = updates
        for state in self.adam.state.values():
            state["step"].fill_(updates)
        self.model.publish()


def _sum_of_squares(shard: torch.Tensor) -> torch.Tensor:
    """Sum in two stages. On a CPU, one norm over millions of elements is off in the fifth digit, by the layout."""
    return torch.linalg.vector_norm(shard.view(-1, ALIGNMENT), dim=1).square().sum()
