"""The ranks that share each layer, and Megatron's operations at the edges of a tensor-parallel region."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .collectives import Group, wait


class TensorGroup(Group):
    """Between tensor-parallel regions, every rank holds all the tokens."""

    def span(self, total: int) -> range:
        """Return this rank's share. Shares may differ by one, so no dimension is ever padded."""
        return range(self.rank * total // self.size, (self.rank + 1) * total // self.size)

    def copy_to_tp_region(self, whole: Tensor) -> Tensor:
        """Hand a value that all ranks hold to sharded work. Its gradient is the sum of theirs."""
        return whole if self.size == 1 else _Exchange.apply(whole, self, "gather", "sum")

    def reduce_from_tp_region(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial results."""
        return partial if self.size == 1 else _Exchange.apply(partial, self, "sum", "gather")

    def column_matmuls(self, hidden: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        """Do `copy_to_tp_region` and a matmul with each weight. The backward reduction overlaps their gradients."""
        return _ColumnMatmuls.apply(hidden, self, *weights)

    def scatter_tokens(self, whole: Tensor) -> Tensor:
        """Turn [B, T, D] into what this rank holds between tensor-parallel regions."""
        return whole

    def gather_tokens(self, ours: Tensor, shape: torch.Size) -> Tensor:
        """Undo `scatter_tokens`, given [B, T]."""
        return ours

    def _gather(self, ours: Tensor) -> Tensor:
        return ours.view_as(ours)

    def _start_sum(self, partial: Tensor) -> Tensor:
        return self.start_all_reduce(partial)

    def _finish_sum(self, pending: Tensor) -> Tensor:
        return wait(pending)

    def _exchange(self, values: Tensor, how: str) -> Tensor:
        if how == "share":
            return values.chunk(self.size)[self.rank].clone()
        return self._gather(values) if how == "gather" else self._finish_sum(self._start_sum(values))


class SequenceGroup(TensorGroup):
    """Sequence parallelism: between regions, each rank holds its share of the tokens, as [B T / size, D].

    A norm there gets a partial gradient on each rank. The optimizer sums those once a step, all together.
    """

    def scatter_tokens(self, whole: Tensor) -> Tensor:
        return _Exchange.apply(whole.flatten(0, 1), self, "share", "gather")

    def gather_tokens(self, ours: Tensor, shape: torch.Size) -> Tensor:
        return _Exchange.apply(ours, self, "gather", "share").view(*shape, -1)

    def _gather(self, ours: Tensor) -> Tensor:
        return wait(self.start_all_gather(ours))

    def _start_sum(self, partial: Tensor) -> Tensor:
        return self.start_reduce_scatter(partial)

    def _finish_sum(self, pending: Tensor) -> Tensor:
        return self.finish_reduce_scatter(pending)


class _Exchange(torch.autograd.Function):
    """Applies one of a group's exchanges in the forward pass, and another to the gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: TensorGroup, forward: str, backward: str) -> Tensor:
        context.group, context.how = group, backward
        return group._exchange(values, forward)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.group._exchange(gradient, context.how), None, None, None


class _ColumnMatmuls(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, group: TensorGroup, *weights: Tensor) -> tuple[Tensor, ...]:
        whole = group._gather(hidden)
        context.group = group
        context.save_for_backward(whole, *weights)
        return tuple([F.linear(whole, weight) for weight in weights])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        whole, *weights = context.saved_tensors
        rows = [gradient.flatten(0, -2) for gradient in gradients]
        partial = rows[0] @ weights[0]
        for gradient, weight in zip(rows[1:], weights[1:], strict=True):
            partial.addmm_(gradient, weight)
        pending = context.group._start_sum(partial.view_as(whole))
        weight_gradients = [gradient.T @ whole.flatten(0, -2) for gradient in rows]
        return context.group._finish_sum(pending), None, *weight_gradients
