"""Rows for one replica: its first rank reads them, and the others get them from it."""

import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.loader import Loader, Rows

from ..model.batch import Batch
from ..parallel.mesh import Mesh
from .run import Run


class Feed:
    """Gives a global batch as this replica's micro-batches: rows [B, 3, T] and, if stored, the teacher's states."""

    def __init__(self, run: Run, mesh: Mesh, state_dim: int = 0) -> None:
        self.run, self.mesh, self.state_dim = run, mesh, state_dim
        self.rows = run.recipe.train.global_batch // mesh.replicas
        slots = range(mesh.replica * self.rows, (mesh.replica + 1) * self.rows)
        self.loader = Loader(run.mixture, run.order(), slots, run.last_step, state_dim) if mesh.leads_replica else None

    def train(self, step: int) -> list[tuple[Tensor, ...]]:
        return self._share(self.loader.train(step) if self.loader else None)

    def validation(self, source: int, batch: int) -> list[tuple[Tensor, ...]]:
        return self._share(self.loader.validation(source, batch) if self.loader else None)

    def close(self) -> None:
        if self.loader:
            self.loader.close()

    def _share(self, rows: Rows | None) -> list[tuple[Tensor, ...]]:
        seq_len = self.run.mixture.seq_len
        tensors = [self._from_leader(rows and rows.ints, (3, seq_len), torch.int32)]
        if self.run.recipe.data.reverse:
            tensors = [Batch.unpack(tensors[0]).flipped().pack()]
        if self.state_dim:
            states = self._from_leader(rows and rows.states, (seq_len, self.state_dim), torch.float16)
            tensors.append(states.to(self.run.dtype).view(torch.uint8))
        return list(zip(*(tensor.split(self.run.recipe.train.micro_batch) for tensor in tensors), strict=True))

    def _from_leader(self, array: object, row_shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        device = self.mesh.device
        tensor = (
            torch.empty(self.rows, *row_shape, dtype=dtype, device=device)
            if array is None
            else torch.as_tensor(array, device=device)
        )
        dist.broadcast(tensor, group=self.mesh.replica_group, group_src=0)
        return tensor
