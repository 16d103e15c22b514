"""The ranks that share each layer, and Megatron's two operations at the edges of a sharded region."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class TensorGroup:
    """The default is one rank alone, which needs no process group."""

    rank: int = 0
    size: int = 1
    processes: dist.ProcessGroup | None = None

    def span(self, total: int) -> range:
        """This rank's share. Shares may differ by one, so no dimension is ever padded."""
        return range(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def reduce_(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, and unseen by autograd."""
        if self.size > 1:
            dist.all_reduce(values, operation, self.processes)
        return values

    def enter(self, whole: Tensor) -> Tensor:
        """Hand a value that all ranks hold to sharded work. Its gradient is the sum of theirs."""
        return whole if self.size == 1 else _Enter.apply(whole, self)

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results."""
        return partial if self.size == 1 else _Leave.apply(partial, self)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, group: TensorGroup) -> Tensor:
        context.group = group
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.reduce_(gradient.clone(memory_format=torch.contiguous_format)), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partial: Tensor, group: TensorGroup) -> Tensor:
        return group.reduce_(partial.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
