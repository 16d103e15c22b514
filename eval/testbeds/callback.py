"""Where the data is a testbed, validation also evaluates the model on its held-out problems."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from data_pipeline.testbeds import testbed_of
from megatron_ext.checkpoint.store import WEIGHT
from megatron_ext.runs.history import read_history
from megatron_ext.training.loop import Callback
from megatron_ext.training.trainer import Metrics, Trainer

from .metrics import task_metrics


class TestbedCallback(Callback):
    def on_start(self, trainer: Trainer) -> None:
        sources, reverse = trainer.run.mixture.sources, trainer.run.recipe.data.reverse
        self.testbed = testbed_of(sources[0].dataset) if len(sources) == 1 and not reverse else None

    def after_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        """Gather the weights on rank 0, since a testbed's model is small, and evaluate there."""
        if self.testbed is None:
            return
        shards = [each for each in trainer.shards() if each.name.startswith(WEIGHT)]
        gathered: list[Any] | None = None if dist.get_rank() else [None] * dist.get_world_size()
        dist.gather_object([replace(each, values=each.values.to("cpu", copy=True)) for each in shards], gathered)
        if gathered is None:
            return
        weights: dict[str, torch.Tensor] = {}
        for shard in (each for rank in gathered for each in rank):
            extents = zip(shard.offset, shard.values.shape, strict=True)
            box = tuple(slice(start, start + size) for start, size in extents)
            weights.setdefault(shard.name.removeprefix(WEIGHT), torch.empty(shard.full_shape))[box] = shard.values
        lines = read_history(trainer.run.directory.metrics, containing=b'"task/')
        metrics |= task_metrics(trainer.run, self.testbed, weights, trainer.step, [{}, *lines][-1], trainer.mesh.device)
