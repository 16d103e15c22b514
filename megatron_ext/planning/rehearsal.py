"""Runs one optimizer step at full size, through the real engine and DeepSpeed, with no GPU and no other ranks."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, HashStore, _resolve_process_group

from ..engine.pipeline import Engine
from ..engine.rows import distribute
from ..engine.stage import Unit
from ..objectives.accumulator import LossAccumulator
from ..parallel.mesh import Mesh
from .hardware import Hardware
from .job_spec import JobSpec
from .timeline import seconds_by_part
from .tracing import Collective, Event, Recorder

META = torch.device("meta")  # its tensors have shapes and no data


@dataclass(frozen=True)
class RankTrace:
    rank: int
    events: list[Event]
    peak_bytes: int

    @property
    def collectives(self) -> list[Collective]:
        return [event for event in self.events if isinstance(event, Collective)]


@dataclass(frozen=True)
class Rehearsal:
    job: JobSpec
    ranks: list[RankTrace]  # the first of each pipeline rank; the others differ only in which shard they hold

    @classmethod
    def of(cls, job: JobSpec, hardware: Hardware) -> "Rehearsal":
        layout = job.recipe.parallel
        return cls(job, [trace_rank(job, hardware, stage * layout.tp) for stage in range(layout.pp)])

    def seconds(self, whole_rows: bool = False) -> dict[str, float]:
        """Estimate the step's seconds by part, on web text or with one document in each row."""
        traces, shares = [rank.events for rank in self.ranks], self.job.attention_shares(whole_rows)
        return seconds_by_part(traces, self.job.recipe.parallel, shares)


def trace_rank(job: JobSpec, hardware: Hardware, rank: int) -> RankTrace:
    recipe, layout, spec = job.recipe, job.recipe.parallel, job.spec
    recorder = Recorder(hardware, recipe.speed, lambda name: dist.get_process_group_ranks(_resolve_process_group(name)))
    with as_one_rank_of(layout.ranks, rank):
        mesh = Mesh.create(layout, META)
        stage = job.build(mesh.pipeline, spec.cost.split(mesh.pipeline, layout.split), mesh.tensor)
        recorder.watch(stage)
        with recorder:
            engine = Engine(stage, mesh, recipe.train, recipe.optimizer, layout.zero, fill=_allocate)
            recorder.track_resizing(bucket.weights for bucket in engine.model.buckets if bucket.transient)
            engine.optimizer.register_step_pre_hook(lambda *_: setattr(recorder, "part", "optimizer"))
            recorder.finish()
            recorder.peak = recorder.live
            micro_batches = distribute(None, mesh, spec, recipe.train, recipe.data.reverse)
            engine.train(micro_batches, 1, LossAccumulator(), recipe.optimizer.lr)
        engine.close()
    return RankTrace(rank, recorder.finish(), recorder.peak)


def _allocate(unit: Unit) -> None:
    """Make the weights anew while the recorder watches, since the engine may keep those that it does not train."""
    for parameter in unit.module.parameters():
        parameter.data = torch.empty_like(parameter)


@contextmanager
def as_one_rank_of(size: int, rank: int, accelerator: str = "cpu") -> Iterator[None]:
    """Join PyTorch's fake process group, whose collectives return at once."""

    def create(options: Any, _: Any) -> Any:
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    dist.Backend.register_backend("rehearsal", create, extended_api=True, devices=["cpu", "cuda", "meta"])
    before, hook = dict(os.environ), sys.excepthook
    os.environ.update(DS_ACCELERATOR=accelerator, RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    dist.init_process_group("rehearsal", store=HashStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(before)
        sys.excepthook = hook  # joining makes it print the rank
        gc.collect()
