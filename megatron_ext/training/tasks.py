"""Where the data is a testbed, validation also plays its held-out problems."""

import json
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from data_pipeline.testbeds import testbed_of

from ..checkpoint.saving import Piece
from ..checkpoint.store import WEIGHT
from .run import Run


class Tasks:
    def __init__(self, run: Run, device: torch.device) -> None:
        sources, self.run, self.device = run.mixture.sources, run, device
        self.testbed = testbed_of(sources[0].dataset) if len(sources) == 1 and not run.recipe.data.reverse else None

    def metrics(self, pieces: Iterable[Piece], step: int) -> dict[str, float]:
        """Every rank must call this. Rank 0 gathers the weights, which for a testbed are few, and gets the figures."""
        if self.testbed is None:
            return {}
        ours = [
            (each.name, each.full_shape, each.offset, each.values.to("cpu", copy=True))
            for each in pieces
            if each.name.startswith(WEIGHT)
        ]
        gathered: list[Any] | None = None if dist.get_rank() else [None] * dist.get_world_size()
        dist.gather_object(ours, gathered)
        if gathered is None:
            return {}
        weights: dict[str, torch.Tensor] = {}
        for name, shape, offset, values in (piece for rank in gathered for piece in rank):
            box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
            weights.setdefault(name.removeprefix(WEIGHT), torch.empty(shape))[box] = values
        measure = import_module("megatron_ext.eval.testbeds.metrics").task_metrics
        return measure(self.run, self.testbed, weights, step, self._earlier(), self.device)

    def _earlier(self) -> dict[str, float]:
        with (self.run.folder / "metrics.jsonl").open() as lines:
            return json.loads(["{}", *(line for line in lines if '"task/' in line)][-1])
