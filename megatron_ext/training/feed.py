"""Rows for one replica: its first rank reads them, and the others get them from it."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from data_pipeline.loader import Loader, Rows

from ..engine.rows import distribute
from ..engine.stage import MicroBatches
from ..parallel.mesh import Mesh
from .run import Run


class Feed:
    """Gives a global batch as this replica's micro-batches: rows [B, 3, T] and, if stored, the teacher's states."""

    def __init__(self, run: Run, mesh: Mesh, state_dim: int = 0) -> None:
        self.run, self.mesh, self.state_dim = run, mesh, state_dim
        self.rows = run.recipe.train.global_batch // mesh.data.size
        slots = range(mesh.data.rank * self.rows, (mesh.data.rank + 1) * self.rows)
        self.loader = Loader(run.mixture, run.order(), slots, run.last_step, state_dim) if mesh.leads_replica else None
        self._copier = ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
        self._next: tuple[int, Future[list[Tensor]]] | None = None

    def train(self, step: int) -> MicroBatches:
        """The next step's rows are read, and copied to the device, while this one runs."""
        if (loader := self.loader) is None:
            return self._share(None)
        ready = self._next[1].result() if self._next and self._next[0] == step else self._on_device(loader.train(step))
        if step < self.run.last_step and self.mesh.device.type == "cuda":
            self._next = step + 1, self._copier.submit(lambda: self._on_device(loader.train(step + 1)))
        return self._share(ready)

    def validation(self, source: int, batch: int) -> MicroBatches:
        return self._share(self._on_device(self.loader.validation(source, batch)) if self.loader else None)

    def close(self) -> None:
        self._copier.shutdown()
        if self.loader:
            self.loader.close()

    def _on_device(self, rows: Rows) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in (rows.ints, rows.states) if array is not None]
        if (device := self.mesh.device).type != "cuda":
            return tensors
        # On a stream of its own, the copy does not queue behind the step. It has ended when `to` returns.
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            tensors = [tensor.to(device) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(torch.cuda.default_stream(device))
        return tensors

    def _share(self, tensors: list[Tensor] | None) -> MicroBatches:
        seq_len, device = self.run.mixture.seq_len, self.mesh.device
        if tensors is None:
            tensors = [torch.empty(self.rows, 3, seq_len, dtype=torch.int32, device=device)]
            if self.state_dim:
                tensors.append(torch.empty(self.rows, seq_len, self.state_dim, dtype=torch.float16, device=device))
        recipe = self.run.recipe
        return distribute(tensors, self.mesh, recipe.train.micro_batch, self.run.dtype, recipe.data.reverse)
