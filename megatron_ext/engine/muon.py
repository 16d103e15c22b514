"""Runs Muon on whole matrices, whatever the layout, with the mathematics of `torch.optim.Muon`.

The momentum is sharded like the master weights. In each round, every replica is sent the pieces of one matrix's
update, orthogonalises it, and sends the pieces back.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config.recipe import Optimizer
from ..parallel.layers import Placement
from .buckets import Bucket
from .zero import Role, ShardedModel

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = 3.4445, -4.7750, 2.0315
EPS = 1e-7
ADAMW_RMS = 0.2  # of an update, so that the two share a learning rate


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = COEFFICIENTS
    # In two stages: on a CPU, one norm over millions of elements is off in the fifth digit.
    x = matrix / torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).norm().clamp(min=EPS)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@dataclass(frozen=True)
class Matrix:
    place: Placement
    bucket: Bucket
    ours: slice  # of the bucket's shard
    sizes: list[int]  # how many elements each replica has


class Muon:
    def __init__(self, model: ShardedModel, roles: Mapping[Bucket, Role], config: Optimizer) -> None:
        self.mesh, self.dtype, self.weight_decay = model.mesh, model.stage.spec.dtype, config.weight_decay
        self.state = {bucket: {"momentum": torch.zeros_like(bucket.master)} for bucket in roles}
        matrices = [
            Matrix(place, bucket, *bucket.split(number))
            for bucket in roles
            for number, place in enumerate(bucket.places)
        ]
        # A round lasts as long as its largest matrix. Tensor ranks must agree on the order, so it is by whole shapes.
        matrices.sort(key=lambda matrix: (-math.prod(matrix.place.full_shape), matrix.place.name))
        replicas = self.mesh.data.size
        self.rounds = [matrices[start : start + replicas] for start in range(0, len(matrices), replicas)]

    def step(self, lr: float, updates: int) -> None:
        for bucket, state in self.state.items():
            assert bucket.master.grad is not None
            state["momentum"].lerp_(bucket.master.grad, 1 - MOMENTUM)
            bucket.master.grad.lerp_(state["momentum"], MOMENTUM)  # Nesterov's
            bucket.master.mul_(1 - lr * self.weight_decay)
        for matrices in self.rounds:
            for matrix, piece in zip(matrices, self._round(matrices), strict=True):
                rate = lr * ADAMW_RMS * math.sqrt(max(matrix.place.full_shape))
                matrix.bucket.master[matrix.ours].add_(piece, alpha=-rate)

    def _round(self, matrices: list[Matrix]) -> tuple[Tensor, ...]:
        """Return this replica's piece of each matrix's orthogonalised update. Replica n works on matrix n."""
        data = self.mesh.data
        pieces = [matrix.bucket.master.grad[matrix.ours] for matrix in matrices]  # type: ignore[index]
        sent = [len(piece) for piece in pieces] + [0] * (data.size - len(pieces))
        received = matrices[data.rank].sizes if data.rank < len(matrices) else [0] * data.size
        update = data.all_to_all(torch.cat(pieces).to(self.dtype), sent, received)
        if data.rank < len(matrices):
            update = self._as_part_of_whole(update, matrices[data.rank].place)
        return data.all_to_all(update, received, sent).split(sent[: len(pieces)])

    def _as_part_of_whole(self, update: Tensor, place: Placement) -> Tensor:
        """Orthogonalise the whole matrix of which `update` is this tensor rank's part, flattened."""
        shape = place.parameter.shape
        ours = tuple(slice(start, start + size) for start, size in zip(place.offset, shape, strict=True))
        if place.sharded and self.mesh.tensor.size > 1:
            whole = update.new_zeros(place.full_shape)
            whole[ours] = update.view(shape)
            return orthogonalise(self.mesh.tensor.reduce_(whole))[ours].flatten().contiguous()
        return orthogonalise(update.view(shape)).flatten().contiguous()
