"""Parameters in one flat buffer, of which each replica owns an equal shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..checkpoint.boxes import Index, boxes_of
from ..parallel.collectives import Group, wait
from ..parallel.layers import Placement

ALIGNMENT = 64  # elements, so that every parameter and every shard starts where the fast kernels want it to


@dataclass(frozen=True)
class Reduction:
    """A reduce-scatter that is under way."""

    bucket: "Bucket"
    pending: Tensor
    source: Tensor  # its memory is in use until the wait

    def finish(self) -> None:
        ours, earlier = self.bucket.group.finish_reduce_scatter(self.pending), self.bucket.master.grad
        self.bucket.master.grad = ours if earlier is None else earlier.add_(ours)


class Bucket:
    """The parameters become views of `weights`. `master` is this replica's shard in fp32, which the optimizer updates.

    Gradients are added to an fp32 buffer as they arrive, which exists only from then until it is reduced.
    """

    def __init__(
        self, places: Sequence[Placement], group: Group, device: torch.device, dtype: torch.dtype, transient: bool
    ) -> None:
        """Flatten the parameters. `transient` weights exist only between `gather` and `release`."""
        self.places, self.group, self.transient = places, group, transient
        self.trained = places[0].parameter.requires_grad
        self._spans, size = [], 0
        for place in places:
            self._spans.append(slice(size, size + place.parameter.numel()))
            size = _round_up(self._spans[-1].stop, ALIGNMENT)
        size = _round_up(size, ALIGNMENT * group.size)
        starts = [*(span.start for span in self._spans[1:]), size]
        self._gaps = [slice(span.stop, end) for span, end in zip(self._spans, starts, strict=True) if span.stop < end]
        self._ours = slice(group.rank * size // group.size, (group.rank + 1) * size // group.size)

        whole = torch.zeros(size, dtype=torch.float32 if self.trained else dtype, device=device)
        for place, span in zip(places, self._spans, strict=True):
            whole[span] = place.parameter.detach().flatten()
        self.weights = whole.to(dtype)
        self._shard = self.weights[self._ours].clone() if transient else self.weights[self._ours]
        self.master = self._shard if whole is self.weights else whole[self._ours].clone()
        for place, span in zip(places, self._spans, strict=True):
            place.parameter.data = self.weights[span].view(place.parameter.shape)
        self._hooks = [
            place.parameter.register_post_accumulate_grad_hook(partial(self._accumulate, number))
            for number, place in enumerate(places if self.trained else [])
        ]
        self._gradients: Tensor | None = None
        self._unwritten: set[int] = set()
        self._pending: Tensor | None = None
        self._current = True
        self.release()

    def start_gather(self) -> None:
        if not self._current:
            if self.transient:
                self.weights.untyped_storage().resize_(self.weights.nbytes)
            self._pending, self._current = self.group.start_all_gather(self._shard, self.weights), True

    def gather(self) -> None:
        """Make the parameters whole and up to date."""
        self.start_gather()
        if self._pending is not None:
            wait(self._pending)
            self._pending = None

    def release(self) -> None:
        """Free transient weights. The parameters, and what autograd has saved of them, keep the emptied storage."""
        if self.transient and self._current:
            self.gather()
            self.weights.untyped_storage().resize_(0)
            self._current = False

    def publish(self) -> None:
        """Copy `master` into this replica's shard of the weights. The others get it at the next `gather`."""
        if self._current:
            self.gather()
        if self.master is not self._shard:
            self._shard.copy_(self.master)
        self.release()
        self._current = self.group.size == 1

    @property
    def has_gradients(self) -> bool:
        return self._gradients is not None

    def take_gradients(self) -> Tensor:
        """Return the sum since the last call, in which a parameter that got no gradient has zeros."""
        gradients = self._buffer()
        for span in [*self._gaps, *(self._spans[number] for number in self._unwritten)]:
            gradients[span].zero_()
        self._gradients = None
        return gradients

    def start_reduce(self) -> Reduction:
        gradients = self.take_gradients()
        return Reduction(self, self.group.start_reduce_scatter(gradients), gradients)

    def boxes(self, shard: Tensor) -> Iterator[tuple[Placement, Index, Tensor]]:
        """Cut a tensor that is laid out like `master` into views, each with its parameter and its logical offset."""
        for place, span in zip(self.places, self._spans, strict=True):
            start, stop = max(span.start, self._ours.start), min(span.stop, self._ours.stop)
            if start < stop:
                run = shard[start - self._ours.start : stop - self._ours.start]
                for offset, view in boxes_of(run, start - span.start, place.parameter.shape, place.offset):
                    yield place, offset, view

    def split(self, number: int) -> tuple[slice, list[int]]:
        """Return where parameter `number` lies in this replica's shard, and how many elements each replica has."""
        span, size = self._spans[number], len(self.master)
        edges = [min(max(rank * size, span.start), span.stop) for rank in range(self.group.size + 1)]
        ours = (max(0, edge - self._ours.start) for edge in edges[self.group.rank : self.group.rank + 2])
        return slice(*ours), [stop - start for start, stop in pairwise(edges)]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _buffer(self) -> Tensor:
        if self._gradients is None:
            self._gradients = self.master.new_empty(len(self.weights))
            self._unwritten = set(range(len(self.places)))
        return self._gradients

    def _accumulate(self, number: int, parameter: nn.Parameter) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if self._gradients is None and (gradient.numel(), gradient.dtype) == (len(self.weights), torch.float32):
            self._gradients, self._unwritten = gradient.flatten(), set()  # the output head's is too large to copy
            return
        total = self._buffer()[self._spans[number]].view_as(gradient)
        if number in self._unwritten:
            self._unwritten.remove(number)
            total.copy_(gradient)
        else:
            total.add_(gradient)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
