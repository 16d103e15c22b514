"""This rank's place among data x pipeline x tensor ranks, in that order, so that a replica's ranks are neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from ..config.layout import PipelineLayout
from .collectives import Group
from .tensor import TensorGroup

if TYPE_CHECKING:
    from ..config.recipe import Parallel

Value = TypeVar("Value")


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    pipeline: PipelineLayout
    tensor: TensorGroup
    data: Group  # the same shard in every replica
    ends: Group  # this shard's first and last stage, where they differ and we are one of them
    world: Group
    replica_group: dist.ProcessGroup | None  # all ranks of this replica

    @classmethod
    def create(cls, layout: "Parallel", device: torch.device) -> "Mesh":
        """Create the process groups. Every rank must call this."""
        dp, pp, tp, v_shaped = layout.replicas, layout.pp, layout.tp, layout.pipeline.v_shaped
        grid = torch.arange(dp * pp * tp).view(dp, pp, tp)
        ends = _our_group(grid[:, [0, -1]].transpose(1, 2).reshape(-1, 2)) if pp > 1 and not v_shaped else None
        return cls(
            device,
            PipelineLayout(dist.get_rank() // tp % pp, pp, v_shaped),
            TensorGroup.of(_our_group(grid.view(-1, tp))),
            data=Group.of(_our_group(grid.view(dp, -1).T)),
            ends=Group.of(ends) if ends else Group(),
            world=Group.of(dist.group.WORLD),
            replica_group=_our_group(grid.view(dp, -1)),
        )

    @property
    def last(self) -> bool:
        return self.pipeline.last

    @property
    def leads_replica(self) -> bool:
        return self.pipeline.first and self.tensor.rank == 0

    def from_last_stage(self, value: Value | None) -> Value:
        """Give every rank of the replica the last stage's value."""
        box: list[Any] = [value]
        if self.pipeline.ranks > 1:
            holder = self.pipeline.rank_of(self.pipeline.stages - 1) * self.tensor.size
            dist.broadcast_object_list(box, group=self.replica_group, group_src=holder)
        return box[0]


def on_rank_zero(work: Callable[[], Value], shared: type[Exception] | tuple[()] = ()) -> Value:
    """Do something once, and give every rank the result. An error of the `shared` kind is raised on every rank."""
    try:
        box: list[Any] = [work() if dist.get_rank() == 0 else None]
    except shared as error:
        box = [error]
    dist.broadcast_object_list(box, src=0)
    if isinstance(box[0], shared):
        raise box[0]
    return box[0]


def _our_group(groups: torch.Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(groups.tolist())[0]
