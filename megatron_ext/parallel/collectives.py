"""Collectives that start now and are waited for later.

They are PyTorch's functional collectives, which are operators like any other: `torch.compile` keeps them inside a
graph, and a trace on the meta device sees both the start and the wait.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_functional = torch.ops._c10d_functional


def wait(pending: Tensor) -> Tensor:
    """Return a collective's result once it has arrived. On a GPU the stream waits, and the host does not."""
    return _functional.wait_tensor(pending)


@dataclass(frozen=True)
class Group:
    """This rank's place in a process group. The default is one rank, with no process group."""

    rank: int = 0
    size: int = 1
    name: str = ""

    @classmethod
    def of(cls, processes: Any) -> Self:
        return cls(processes.rank(), processes.size(), processes.group_name)

    def reduce_(self, values: Tensor, operation: str = "sum") -> Tensor:
        """All-reduce in place, unseen by autograd. The operation is sum, max or min."""
        if self.size > 1:
            wait(_functional.all_reduce_(values, operation, self.name))
        return values

    def broadcast_(self, values: Tensor) -> Tensor:
        """Give every rank the first rank's values, in place."""
        if self.size > 1:
            wait(_functional.broadcast_(values, 0, self.name))
        return values

    def all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank in turn its number of the values [n], and return what arrives, in the ranks' order."""
        return wait(_functional.all_to_all_single(values, received, sent, self.name)) if self.size > 1 else values

    def start_all_reduce(self, values: Tensor) -> Tensor:
        return _functional.all_reduce(values.contiguous(), "sum", self.name)

    def start_all_gather(self, shard: Tensor, out: Tensor | None = None) -> Tensor:
        """Start to join the ranks' shards [n, ...] into [size n, ...]. A shard may be its own part of `out`."""
        if out is None:
            return _functional.all_gather_into_tensor(shard.contiguous(), self.size, self.name)
        return _functional.all_gather_into_tensor_out(shard, self.size, self.name, out=out)

    def start_reduce_scatter(self, whole: Tensor) -> Tensor:
        """Start to sum [size n, ...] over the ranks. `finish_reduce_scatter` gives this rank's [n, ...] of the sum."""
        if whole.device.type == "cpu":  # gloo's own reduce-scatter is an all-reduce, which sends twice the bytes
            sizes = [len(whole) // self.size] * self.size
            return _functional.all_to_all_single(whole.contiguous(), sizes, sizes, self.name)
        return _functional.reduce_scatter_tensor(whole.contiguous(), "sum", self.size, self.name)

    def finish_reduce_scatter(self, pending: Tensor) -> Tensor:
        arrived = wait(pending)
        return arrived.view(self.size, -1, *arrived.shape[1:]).sum(0) if arrived.device.type == "cpu" else arrived
