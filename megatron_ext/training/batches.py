"""Loads one replica's batches: its first rank reads the rows and sends them to the others."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from data_pipeline.load.loader import Loader, Rows
from data_pipeline.load.mixture import Mixture
from data_pipeline.load.order import Order

from ..config.recipe import Train
from ..engine.rows import distribute
from ..engine.spec import ModelSpec
from ..engine.stage import MicroBatches
from ..parallel.mesh import Mesh


class BatchLoader:
    """Gives a global batch as this replica's micro-batches: rows [B, 3, T] and, if stored, the teacher's states."""

    def __init__(
        self, mixture: Mixture, order: Order, mesh: Mesh, spec: ModelSpec, train: Train, last_step: int, reverse: bool
    ) -> None:
        self.mesh, self.spec, self.config, self.last_step, self.reverse = mesh, spec, train, last_step, reverse
        rows = train.global_batch // mesh.data.size
        slots = range(mesh.data.rank * rows, (mesh.data.rank + 1) * rows)
        self.loader = Loader(mixture, order, slots, last_step, spec.stored_dim) if mesh.leads_replica else None
        self.waited = 0.0  # seconds, for the last step's rows
        self.is_waiting = False
        self._copier = ThreadPoolExecutor(1)
        self._stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
        self._next: tuple[int, Future[list[Tensor]]] | None = None

    def train(self, step: int) -> MicroBatches:
        """Return this step's micro-batches. The next step's rows are read and copied to the device meanwhile."""
        if (loader := self.loader) is None:
            return self._share(None)
        began, self.is_waiting = time.perf_counter(), True
        ready = self._next[1].result() if self._next and self._next[0] == step else self._on_device(loader.train(step))
        self.waited, self.is_waiting = time.perf_counter() - began, False
        if step < self.last_step and self.mesh.device.type == "cuda":
            self._next = step + 1, self._copier.submit(lambda: self._on_device(loader.train(step + 1)))
        return self._share(ready)

    def validation(self, source: int, batch: int) -> MicroBatches:
        return self._share(self._on_device(self.loader.validation(source, batch)) if self.loader else None)

    def of_one_token(self, token: int) -> MicroBatches:
        """Return a batch in which every document is that token alone."""
        if self.loader is None:
            return self._share(None)
        rows = self.loader.read("val", [None] * len(self.loader.slots))
        rows.ints[:, 0] = token
        return self._share(self._on_device(rows))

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
        return distribute(tensors, self.mesh, self.spec, self.config, self.reverse)
