"""This rank's place among data x pipeline x tensor ranks, in that order, so that a replica's ranks are neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .collectives import Group
from .stages import Route
from .tensor import TensorGroup

Value = TypeVar("Value")


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    route: Route
    tensor: TensorGroup
    data: Group  # the same shard in every replica
    ends: Group  # this shard's first and last stage, where they differ and we are one of them
    world: Group
    replica_group: dist.ProcessGroup | None  # all ranks of this replica

    @classmethod
    def create(cls, dp: int, pp: int, tp: int, device: torch.device, folded: bool = False) -> "Mesh":
        """Every rank must call this."""
        grid = torch.arange(dp * pp * tp).view(dp, pp, tp)
        ends = _our_group(grid[:, [0, -1]].transpose(1, 2).reshape(-1, 2)) if pp > 1 and not folded else None
        return cls(
            device,
            Route(dist.get_rank() // tp % pp, pp, folded),
            TensorGroup.of(_our_group(grid.view(-1, tp))),
            data=Group.of(_our_group(grid.view(dp, -1).T)),
            ends=Group.of(ends) if ends else Group(),
            world=Group.of(dist.group.WORLD),
            replica_group=_our_group(grid.view(dp, -1)),
        )

    @property
    def first(self) -> bool:
        return self.route.first

    @property
    def last(self) -> bool:
        return self.route.last

    @property
    def leads_replica(self) -> bool:
        return self.first and self.tensor.rank == 0

    def from_last_stage(self, value: Value | None) -> Value:
        """Give every rank of the replica the last stage's value."""
        box: list[Any] = [value]
        if self.route.ranks > 1:
            holder = self.route.rank_of(self.route.stages - 1) * self.tensor.size
            dist.broadcast_object_list(box, group=self.replica_group, group_src=holder)
        return box[0]


def on_rank_zero(work: Callable[[], Value]) -> Value:
    """Do something once, and give every rank the result."""
    box: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def _our_group(groups: torch.Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(groups.tolist())[0]
