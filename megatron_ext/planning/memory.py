"""Each rank's peak of tensor memory, from traces of one layer and of the losses."""

from dataclasses import dataclass
from functools import cache

from ..config.recipe import Parallel
from ..kernels.vocabulary import CPU_CHUNK, GPU_CHUNK
from ..parallel.stages import Route, Split
from .blueprint import Blueprint, elements
from .tracing import Trace, trace

USABLE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
BUCKET = {2: 5 * 10**8, 4: 10**8}  # by the weights' bytes, how many gradients DeepSpeed copies together to reduce them


def usable(gpu_gb: float) -> float:
    return USABLE * gpu_gb * 1e9


@dataclass(frozen=True)
class RankMemory:
    """Bytes."""

    weights: int
    gradients: int
    optimizer: int
    teacher: int
    working: int  # activations and the losses or, if they are larger, the buffers of the optimizer's step

    @property
    def total(self) -> int:
        return sum(vars(self).values())


class MemoryModel:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self._traces = cache(self._trace)

    def by_rank(self, layout: Parallel, recompute: str | None = None) -> list[RankMemory]:
        """For each pipeline rank."""
        blueprint, recipe = self.blueprint, self.blueprint.recipe
        split, size = blueprint.cost.split(layout.route, layout.split), recipe.train.dtype.itemsize
        layer, last = self._traces(layout.tp, layout.sequence, recompute or recipe.speed.recompute)
        micro_batches = recipe.train.global_batch // (layout.replicas * recipe.train.micro_batch)
        width = blueprint.model.dim + (blueprint.teacher.dim if blueprint.teacher else 0)
        # DeepSpeed holds what a stage receives, and a copy of it.
        received = (
            2 * size * width * recipe.train.micro_batch * blueprint.seq_len // (layout.tp if layout.sequence else 1)
        )
        stored = blueprint.teacher.dim if blueprint.teacher and not blueprint.cost.teacher_layers else 0
        batch = recipe.train.global_batch // layout.replicas * blueprint.seq_len * (12 + (4 + size) * stored)

        ranks = []
        for rank in range(layout.pp):
            route = Route(rank, layout.pp, layout.route.folded)
            stage = blueprint.build(route, split, layout.tp)
            trained = sum(parameter.numel() for parameter in stage.parameters() if parameter.requires_grad)
            waiting = sum(
                min(micro_batches, route.stages - number) * (len(split.student[number]) * layer.kept + received)
                for number in route.ours
            )
            passes = waiting + (last.peak if route.last else layer.peak) - layer.kept
            step = 4 * min(trained, BUCKET[size]) + (4 * trained // layout.replicas if size == 4 else 0)
            teacher = size * elements(stage.teacher.model if stage.teacher else None)
            state = 12 * trained // layout.replicas
            ranks.append(RankMemory(size * elements(stage), 4 * trained, state, teacher, batch + max(passes, step)))
        return ranks

    def _trace(self, tp: int, sequence: bool, recompute: str) -> tuple[Trace, Trace]:
        """A middle stage and the last, with one layer each."""
        blueprint, recipe = self.blueprint, self.blueprint.recipe
        chunk = recipe.speed.chunk_tokens or (CPU_CHUNK if recipe.parallel.device == "cpu" else GPU_CHUNK)
        changes = {"recompute": recompute, "compile": False, "losses": "torch", "chunk_tokens": chunk}
        speed, split = recipe.speed.model_copy(update=changes), Split([range(1)] * 3, [range(0)] * 3)
        sizes = recipe.train.micro_batch, blueprint.seq_len, recipe.train.dtype
        teacher_dim = blueprint.teacher.dim if blueprint.teacher else 0
        middle, last = (blueprint.build(Route(rank, 3), split, tp, sequence, speed) for rank in (1, 2))
        return trace(middle, *sizes, teacher_dim), trace(last, *sizes, teacher_dim)
