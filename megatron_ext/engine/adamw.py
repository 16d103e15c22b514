"""Runs AdamW on each rank's shards."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..config.recipe import Optimizer
from .buckets import Bucket
from .zero import Role, ShardedModel

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    def __init__(self, model: ShardedModel, roles: Mapping[Bucket, Role], config: Optimizer) -> None:
        groups = [
            {"params": masters, "weight_decay": config.weight_decay * decays}
            for decays in (True, False)
            if (masters := [bucket.master for bucket, role in roles.items() if role.decays == decays])
        ]
        self.adam: torch.optim.Optimizer
        if model.stage.speed.optimizer == "apex":
            from apex.optimizers import FusedAdam

            self.adam = FusedAdam(groups, lr=config.lr, betas=config.betas, eps=config.eps, adam_w_mode=True)
        else:
            self.adam = torch.optim.AdamW(groups, config.lr, config.betas, config.eps)
            for group in self.adam.param_groups:
                group["fused"] = True  # as an argument, it is refused on the meta device
        # Adam would create its state late, and a resume needs it now.
        self.state: dict[Bucket, dict[str, Tensor]] = {
            bucket: {key: torch.zeros_like(bucket.master) for key in MOMENTS} for bucket in roles
        }
        for bucket, moments in self.state.items():
            self.adam.state[bucket.master] = {"step": bucket.master.new_zeros(()), **moments}
        self._updates = 0

    def step(self, lr: float, updates: int) -> None:
        """Update the masters, which have had `updates` before."""
        for state in self.adam.state.values() if updates != self._updates else ():  # after a resume
            state["step"].fill_(updates)
        for group in self.adam.param_groups:
            group.update(lr=lr, step=updates)  # apex keeps its count in the group
        self.adam.step()
        self._updates = updates + 1
