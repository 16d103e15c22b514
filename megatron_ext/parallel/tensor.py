"""The ranks that share each layer, and Megatron's operations at the edges of a sharded region.

On the meta device nothing is sent, so a layout can be traced without its ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TensorGroup:
    """Between sharded regions, every rank holds all the tokens. The default is one rank, with no process group."""

    rank: int = 0
    size: int = 1
    processes: dist.ProcessGroup | None = None

    def span(self, total: int) -> range:
        """This rank's share. Shares may differ by one, so no dimension is ever padded."""
        return range(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def reduce_(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place, and unseen by autograd."""
        if self.size > 1 and not values.is_meta:
            dist.all_reduce(values, operation, self.processes)
        return values

    def enter(self, whole: Tensor) -> Tensor:
        """Hand a value that all ranks hold to sharded work. Its gradient is the sum of theirs."""
        return whole if self.size == 1 else _move(whole, _same, self._sum)

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results."""
        return partial if self.size == 1 else _move(partial, self._sum, _same)

    def our_tokens(self, whole: Tensor) -> Tensor:
        """[B, T, D] -> what this rank holds between sharded regions."""
        return whole

    def all_tokens(self, ours: Tensor, shape: torch.Size) -> Tensor:
        """The reverse, given [B, T]."""
        return ours

    def on_our_tokens(self, weight: Tensor) -> Tensor:
        """A weight that all ranks hold, for use between sharded regions."""
        return weight

    def _sum(self, values: Tensor) -> Tensor:
        return self.reduce_(values.clone(memory_format=torch.contiguous_format))


class SequenceGroup(TensorGroup):
    """Sequence parallelism: between sharded regions, each rank holds its share of the tokens, as [B T / size, D]."""

    def enter(self, whole: Tensor) -> Tensor:
        return _move(whole, self._gather, self._scatter_sum)

    def leave(self, partial: Tensor) -> Tensor:
        return _move(partial, self._scatter_sum, self._gather)

    def our_tokens(self, whole: Tensor) -> Tensor:
        return _move(whole.flatten(0, 1), self._share, self._gather)

    def all_tokens(self, ours: Tensor, shape: torch.Size) -> Tensor:
        return _move(ours, self._gather, self._share).view(*shape, -1)

    def on_our_tokens(self, weight: Tensor) -> Tensor:
        return super().enter(weight)

    def _share(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.size)[self.rank].clone()

    def _gather(self, ours: Tensor) -> Tensor:
        whole = ours.new_empty(len(ours) * self.size, ours.shape[1])
        if not ours.is_meta:
            dist.all_gather_into_tensor(whole, ours.contiguous(), self.processes)
        return whole

    def _scatter_sum(self, partial: Tensor) -> Tensor:
        ours = partial.new_empty(len(partial) // self.size, partial.shape[1])
        if not partial.is_meta:
            dist.reduce_scatter_tensor(ours, partial.contiguous(), group=self.processes)
        return ours


def _same(values: Tensor) -> Tensor:
    return values


@_disable_dynamo  # torch.compiler.disable, without the seconds that importing the compiler takes
def _move(values: Tensor, forward: Move, backward: Move) -> Tensor:
    return _Move.apply(values, forward, backward)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward: Move, backward: Move) -> Tensor:
        context.move_back = backward
        return forward(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.move_back(gradient), None, None
