"""ZeRO: when each bucket's weights are gathered and its gradients reduced, so that the traffic runs beside compute.

Level 1 shards the optimizer's state, and reduces gradients in a step's last backward pass. Level 2 reduces them in
every backward pass, so that they too are held only as shards. Level 3 also holds a layer's weights only while it runs.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model.llama import Layer
from ..parallel.collectives import Group
from ..parallel.layers import Embedding, Placement, placements
from ..parallel.mesh import Mesh
from ..runs.lineage import Joined
from .buckets import Bucket, Reduction
from .stage import Stage, Unit

IN_FLIGHT = 2  # reductions; each holds a bucket's whole fp32 gradient


@dataclass(frozen=True)
class Role:
    """What the optimizer must know of a bucket's parameters."""

    decays: bool
    hidden_matrix: bool  # of a layer or a head, and no table of embeddings
    copies: Group  # the ranks of this replica that hold the same parameters
    partial: bool  # then each of those has a part of the gradient, and otherwise all of it
    clipping: int  # which of the model's `clipped_alone` it is, from 1, or 0 for the backbone's norm
    missed: int  # the updates from before a branch added it


class ShardedModel:
    """Moves a stage's parameters into buckets on the mesh's device, and drives those from hooks on its layers."""

    def __init__(self, stage: Stage, mesh: Mesh, level: int, fill: Callable[[Unit], None]) -> None:
        """Shard one unit at a time, so that no rank holds all weights in fp32. `fill` writes a unit's first weights."""
        self.stage, self.mesh, self.level = stage, mesh, level
        self.roles: dict[Bucket, Role] = {}  # of those that are trained
        chosen = sorted(stage.spec.objectives.items())
        self.clipped_alone = [name for name, (_, config) in chosen if config.clipped_alone]
        self._units = stage.units()
        vectors: dict[Role, list[Placement]] = defaultdict(list)
        self._buckets = [self._adopt(unit, fill, vectors) for unit in self._units]
        # Norms' weights and the like are too small to send layer by layer.
        self._vectors = [self._bucket(places, role) for role, places in vectors.items()]
        self.buckets = [*self._vectors, *(bucket for buckets in self._buckets for bucket in buckets)]
        for head in [stage.head, *stage.objectives.modules()] if stage.last else ():
            if isinstance(head, Embedding) and head.weight.requires_grad:
                head.weight.grad_dtype = None  # the vocabulary pass makes this gradient in fp32
        self._reductions: deque[Reduction] = deque()
        self._due: list[int] = []  # the units that the running backward pass is yet to reduce
        self._gathered: int = 0  # how many units are known to be up to date
        self._transient = [n for n, buckets in enumerate(self._buckets) if any(each.transient for each in buckets)]
        frozen = [name for name, stream in stage.spec.encoders.items() if not stream.trained]
        self._forward_only = {number for number, unit in enumerate(self._units) if unit.stream in frozen}
        for number, unit in enumerate(self._units) if mesh.data.size > 1 else ():
            if stage.last and unit.module is stage.model.norm:
                unit.module.register_forward_pre_hook(self._before_losses)
            elif unit.stream or not unit.owner:
                unit.module.register_forward_pre_hook(partial(self._before_forward, number))
            if isinstance(unit.module, Layer):
                unit.module.register_forward_hook(partial(self._after_forward, number))
        self.publish()

    def begin_backward(self, stage: int, last: bool) -> None:
        """Call this before each backward pass of a pipeline stage, and say whether it is the step's last."""
        reduces = self.mesh.data.size > 1 and (last or self.level > 1)
        self._due = [number for number, unit in enumerate(self._units) if reduces and unit.stage == stage]

    def end_backward(self) -> None:
        self._release(self._transient)
        self._done_after(-1)

    def finish_gradients(self) -> None:
        """Leave in each trained bucket's `master.grad` its shard of the gradient, summed over all ranks."""
        if self.mesh.data.size > 1:
            self._reduce(self._vectors)
            self._finish_reductions()
        for bucket, role in self.roles.items():
            if self.mesh.data.size == 1:
                bucket.master.grad = bucket.take_gradients()
            assert bucket.master.grad is not None and not bucket.has_gradients, "a gradient came after its reduction"
            if role.partial:
                role.copies.reduce_(bucket.master.grad)
            else:  # different reductions can differ in the last bit, which would let the copies drift apart
                role.copies.broadcast_(bucket.master.grad)

    def publish(self) -> None:
        """Copy the updated master weights into this replica's shards.

        They are gathered beside the next forward pass. Sent now, they would hold up that step's first small reductions.
        """
        for bucket in self.roles:
            bucket.publish()
        self._gathered = 0

    def gather(self, units: int | None = None) -> None:
        """Bring the first `units` up to date, by default all, and start on the rest that are not transient."""
        if not self._gathered:
            first = [bucket for number in self._transient[:2] for bucket in self._buckets[number]]
            for bucket in self.buckets:
                if not bucket.transient or bucket in first:
                    bucket.start_gather()
        units = len(self._units) if units is None else units
        for buckets in [self._vectors, *self._buckets[self._gathered : units]]:
            for bucket in buckets:
                if not bucket.transient:
                    bucket.gather()
        self._gathered = max(self._gathered, units)

    def _adopt(self, unit: Unit, fill: Callable[[Unit], None], vectors: dict[Role, list[Placement]]) -> list[Bucket]:
        fill(unit)
        device, dtype, is_layer = self.mesh.device, self.stage.spec.dtype, isinstance(unit.module, Layer)
        transient = is_layer and self.level == 3 and self.mesh.data.size > 1
        groups: dict[Role | None, list[Placement]] = defaultdict(list)
        for place in placements(unit.module, unit.name):
            parameter = place.parameter
            if parameter.requires_grad:
                (groups if parameter.ndim > 1 else vectors)[self._role(unit, place)].append(place)
            elif transient and place.sharded:
                groups[None].append(place)
            else:
                parameter.data = parameter.data.to(device, dtype if parameter.is_floating_point() else None)
        for module in unit.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        return [self._bucket(places, role, transient) for role, places in groups.items()]

    def _role(self, unit: Unit, place: Placement) -> Role:
        tables = [each.weight for each in unit.module.modules() if isinstance(each, Embedding | nn.Embedding)]
        hidden_matrix = place.parameter.ndim == 2 and not any(place.parameter is table for table in tables)
        clipping = self.clipped_alone.index(unit.owner) + 1 if unit.owner in self.clipped_alone else 0
        missed = self.stage.spec.joined.get(unit.owner or "", Joined()).updates
        role = partial(Role, place.parameter.ndim > 1, hidden_matrix, clipping=clipping, missed=missed)
        if self.stage.shares_embedding and unit.name == "model.embed_tokens":
            return role(self.mesh.ends, partial=True)
        if place.sharded:
            return role(Group(), partial=False)
        return role(self.mesh.tensor, partial=self.stage.sequence and isinstance(unit.module, Layer))

    def _bucket(self, places: list[Placement], role: Role | None, transient: bool = False) -> Bucket:
        bucket = Bucket(places, self.mesh.data, self.mesh.device, self.stage.spec.dtype, transient)
        if role is not None:
            self.roles[bucket] = role
        return bucket

    def _before_forward(self, number: int, *_: Any) -> None:
        self.gather(number + 1)
        self._prefetch([each for each in self._transient if each >= number][:2])
        for bucket in self._buckets[number]:
            bucket.gather()

    def _before_losses(self, *_: Any) -> None:
        self.gather()
        self._finish_reductions()  # of the micro-batch before: memory is about to peak

    def _after_forward(self, number: int, _: Any, __: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(self._before_backward, number))
        if self._transient and not (output.requires_grad and number == self._transient[-1]):
            self._release([number])

    def _before_backward(self, number: int, _: Tensor) -> None:
        """Gather this layer and reduce all later units, whose gradients are done: autograd runs newest nodes first."""
        self._release(each for each in self._transient if each > number)
        earlier = [each for each in self._transient if each <= number and each not in self._forward_only]
        self._prefetch(earlier[:-3:-1])
        self._done_after(number)
        for bucket in self._buckets[number]:
            bucket.gather()

    def _done_after(self, number: int) -> None:
        while self._due and self._due[-1] > number:
            self._reduce(self._buckets[self._due.pop()])

    def _prefetch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for bucket in self._buckets[number]:
                bucket.start_gather()

    def _release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for bucket in self._buckets[number]:
                bucket.release()

    def _reduce(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if bucket.trained:
                self._finish_reductions(keep=IN_FLIGHT - 1)
                with torch.no_grad():
                    self._reductions.append(bucket.start_reduce())

    def _finish_reductions(self, keep: int = 0) -> None:
        while len(self._reductions) > keep:
            self._reductions.popleft().finish()
