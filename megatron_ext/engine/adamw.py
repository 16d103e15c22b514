"""Runs AdamW on each rank's shards."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..config.recipe import Optimizer
from .buckets import Bucket
from .zero import Role, ShardedModel

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    def __init__(self, model: ShardedModel, roles: Mapping[Bucket, Role], config: Optimizer) -> None:
        alike = defaultdict(list)
        for bucket, role in roles.items():
            alike[role.decays, role.missed].append(bucket.master)
        groups = [
            {"params": masters, "weight_decay": config.weight_decay * decays, "missed": missed}
            for (decays, missed), masters in alike.items()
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
        for group in self.adam.param_groups:
            group.update(lr=lr, step=updates - group["missed"])  # apex keeps its count in the group
            for master in group["params"] if updates != self._updates else ():  # after a resume
                self.adam.state[master]["step"].fill_(group["step"])
        self.adam.step()
        self._updates = updates + 1
