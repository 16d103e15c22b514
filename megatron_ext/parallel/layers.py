"""Matrices split over tensor ranks. None has a bias, and `model.initialize` fills them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .tensor import TensorGroup


class Sharded(nn.Module):
    """This rank's `span` of a matrix's rows (axis 0) or columns (axis 1)."""

    def __init__(self, rows: int, columns: int, axis: int, group: TensorGroup, std: float | None = None) -> None:
        """Allocate the shard. `std` overrides the model's standard deviation for the initial weights."""
        super().__init__()
        self.group, self.axis, self.std = group, axis, std
        self.full_shape = (rows, columns)
        self.matmul: Callable[[Tensor, Tensor], Tensor] = F.linear  # fp8 training replaces it
        self.span = group.span(self.full_shape[axis])
        self.weight = nn.Parameter(torch.empty((len(self.span), columns) if axis == 0 else (rows, len(self.span))))


class ColumnLinear(Sharded):
    """Maps the whole input to this rank's share of the output."""

    def __init__(self, inputs: int, outputs: int, group: TensorGroup, std: float | None = None) -> None:
        super().__init__(outputs, inputs, 0, group, std)

    def forward(self, whole: Tensor) -> Tensor:
        return project(whole, self)[0]


def project(hidden: Tensor, *layers: ColumnLinear) -> tuple[Tensor, ...]:
    """Apply several layers to one input [..., D], so that they share one exchange in each pass."""
    group, trained = layers[0].group, torch.is_grad_enabled() and layers[0].weight.requires_grad
    if group.size > 1 and trained and layers[0].matmul is F.linear:
        return group.column_matmuls(hidden, *[layer.weight for layer in layers])
    whole = group.copy_to_tp_region(hidden)
    return tuple([layer.matmul(whole, layer.weight) for layer in layers])


class RowLinear(Sharded):
    """Maps this rank's share of the input to the whole output."""

    def __init__(self, inputs: int, outputs: int, group: TensorGroup, std: float | None = None) -> None:
        super().__init__(outputs, inputs, 1, group, std)

    def forward(self, share: Tensor) -> Tensor:
        return self.group.reduce_from_tp_region(self.matmul(share, self.weight))


class Linear(RowLinear):
    """Maps the whole input to the whole output."""

    def forward(self, whole: Tensor) -> Tensor:
        return super().forward(self.group.copy_to_tp_region(whole)[..., self.span.start : self.span.stop])


class Embedding(Sharded):
    """A table split by token. The output head is one too."""

    def __init__(self, vocab_size: int, dim: int, group: TensorGroup) -> None:
        super().__init__(vocab_size, dim, 0, group)

    def forward(self, tokens: Tensor) -> Tensor:
        """Look up tokens [...], and return their embeddings [..., D]."""
        if self.group.size == 1:
            return F.embedding(tokens, self.weight)
        ours = (tokens >= self.span.start) & (tokens < self.span.stop)
        partial = F.embedding((tokens - self.span.start) * ours, self.weight) * ours[..., None]
        return self.group.reduce_from_tp_region(partial)


@dataclass(frozen=True)
class Placement:
    """Where a rank's parameter lies in the logical one."""

    name: str
    parameter: nn.Parameter
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]
    sharded: bool


def placements(root: nn.Module, prefix: str = "") -> Iterator[Placement]:
    owners = {id(module.weight): module for module in root.modules() if isinstance(module, Sharded)}
    for name, parameter in root.named_parameters(prefix):
        if (owner := owners.get(id(parameter))) is None:
            yield Placement(name, parameter, tuple(parameter.shape), (0,) * parameter.ndim, sharded=False)
        else:
            offset = (owner.span.start, 0) if owner.axis == 0 else (0, owner.span.start)
            yield Placement(name, parameter, owner.full_shape, offset, sharded=True)
