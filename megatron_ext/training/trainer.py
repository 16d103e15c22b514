"""One rank's view of a run: build the model, take a step, validate, save and restore."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.mixture import Mixture
from data_pipeline.rows import Ints

from ..checkpoint.hugging_face import open_weights
from ..checkpoint.saving import Piece, Saver
from ..checkpoint.store import WEIGHT, Checkpoint, Record, load_weights
from ..config.loading import chosen_objectives, recipe_cost
from ..model.initialize import initialize
from ..objectives.base import Context, Corpus
from ..objectives.tally import Tally
from ..parallel.layers import placements
from ..parallel.mesh import Mesh
from ..parallel.tensor import SequenceGroup
from .backends import settled
from .engine import Engine
from .feed import Feed
from .run import Run
from .schedule import learning_rate
from .skipping import Skipping
from .stage import MicroBatches, Stage
from .tasks import Tasks

Metrics = dict[str, float]


class Trainer:
    """Every rank makes the same calls, and gets the same figures back."""

    def __init__(
        self, run: Run, mesh: Mesh, teacher: Checkpoint | None = None, resume: Checkpoint | None = None
    ) -> None:
        self.run, self.mesh, recipe = run, mesh, run.recipe
        self.description = run.description(teacher)
        shape = teacher.record.run.model if teacher else None
        online = recipe.teacher.states == "online"
        self.speed = settled(recipe.speed, mesh.device, run.dtype, [run.model, shape or run.model])
        corpus = corpus_of(run.mixture, run.model.vocab_size) if mesh.last and recipe.objectives else None
        context = Context(run.model, mesh.tensor, recipe.seed, shape.dim if shape else 0, corpus, self.speed)
        self.cost = recipe_cost(recipe, run.model, run.mixture.seq_len, shape)
        split = self.cost.split(mesh.route, recipe.parallel.split)
        sequence = recipe.parallel.sequence and mesh.tensor.size > 1
        layer_group = SequenceGroup(**vars(mesh.tensor)) if sequence else None
        self.stage = Stage(context, chosen_objectives(recipe), mesh.route, split, mesh.device, layer_group)
        if teacher and online:
            held = self.stage.add_teacher(teacher.record.run.model, recipe.teacher.layer)
            load_weights(held.model.to(run.dtype), teacher.tensors(), f"{WEIGHT}model")

        for name, part in self.stage.named_children():
            if name == "objectives" or not (resume or run.imported):
                initialize(part, recipe.seed, recipe.model.init_std, name)
        if run.imported:
            files, prefix = (resume.tensors(), WEIGHT) if resume else (open_weights(run.imported.folder), "")
            for name, part in self.stage.backbone().items():
                load_weights(part, files, prefix + name)
        self.frozen = self._freeze_backbone() if recipe.model.frozen else []
        self.engine = Engine(self.stage, mesh, recipe.train, recipe.optimizer)
        if resume is not None:
            self._restore(resume)
        self.feed = Feed(run, mesh, 0 if online else context.teacher_dim)
        self.skipping = Skipping(recipe.train)
        if resume is not None:
            self.skipping = Skipping(recipe.train, resume.record.recent_norms, resume.record.skipped_in_a_row)
        self.tasks = Tasks(run, mesh.device)
        self.saver = Saver(recipe, dist.get_rank(), dist.get_world_size())

    def step(self, step: int) -> Metrics:
        self.saver.check()
        lr = learning_rate(self.run.recipe.optimizer, step, self.run.last_step)
        micro_batches, tally = self.feed.train(step), Tally()
        self.stage.begin_round(micro_batches, step, tally, self.engine.loss_scale, self._sum_replicas)
        grad_norm = self.engine.train(micro_batches, lr, self.skipping.limit)
        skipped = {"skipped": True} if self.skipping.skipped(grad_norm) else {}
        return self._metrics(tally, step) | {"grad_norm": grad_norm, "lr": lr, **skipped}

    def validate(self, step: int) -> Metrics:
        """Each source by itself and, under `val/`, their mean by weight."""
        by_source = {}
        for number, source in enumerate(self.run.mixture.sources):
            if source.val:
                tally = Tally(diagnose=True)
                for batch in range(math.ceil(len(source.val) / self.run.recipe.train.global_batch)):
                    # Counted from 0, not by the step, so that an objective's random draws repeat at each validation.
                    self.evaluate(self.feed.validation(number, batch), batch, tally)
                by_source[source.name] = (source.share, self._metrics(tally, step))
        metrics: Metrics = {}
        for name, (share, figures) in by_source.items():
            share /= sum(each for each, _ in by_source.values())
            for key, value in figures.items():
                metrics[f"val/{key}"] = metrics.get(f"val/{key}", 0) + share * value
                if len(self.run.mixture.sources) > 1:
                    metrics[f"val/source/{name}/{key}"] = value
        return metrics | self.tasks.metrics(
            chain(self.engine.pieces(copies=False), self.frozen, self._untrained(False)), step
        )

    def evaluate(self, micro_batches: MicroBatches, step: int, tally: Tally) -> None:
        self.stage.begin_round(micro_batches, step, tally, 1, self._sum_replicas)
        self.engine.evaluate(micro_batches)

    def save(self, step: int) -> None:
        """The files are written while training goes on."""
        record = Record(
            step=step,
            updates=self.engine.updates,
            run=self.description,
            files={},
            recent_norms=list(self.skipping.recent_norms),
            skipped_in_a_row=self.skipping.in_a_row,
        )
        self.saver.start(record, [*self.engine.pieces(copies=False), *self.frozen, *self._untrained(False)])

    def close(self) -> None:
        """Once this returns, on any rank, the last checkpoint is published."""
        self.saver.wait()
        dist.barrier()
        self.feed.close()
        self.engine.close()

    def _freeze_backbone(self) -> list[Piece]:
        """Returns this rank's part of it for the checkpoints, as it came: the engine may round its own copy to bf16."""
        dtype, pieces = getattr(torch, self.description.export_dtype), []
        for name, part in self.stage.backbone().items():
            part.requires_grad_(False)
            for place in placements(part, WEIGHT + name):
                if self.mesh.replica == 0 and (place.sharded or self.mesh.tensor.rank == 0):
                    pieces.append(
                        Piece(place.name, place.full_shape, place.offset, place.parameter.data.to("cpu", dtype))
                    )
        return pieces

    def _untrained(self, copies: bool) -> Iterator[Piece]:
        """The objectives' parameters that get no gradient, and so are unknown to the optimizer."""
        for place in placements(self.stage.objectives, f"{WEIGHT}objectives") if self.mesh.last else ():
            ours = self.mesh.replica == 0 and (place.sharded or self.mesh.tensor.rank == 0)
            if not place.parameter.requires_grad and (copies or ours):
                yield Piece(place.name, place.full_shape, place.offset, place.parameter.data)

    def _restore(self, checkpoint: Checkpoint) -> None:
        tensors = checkpoint.tensors()
        untrained = [piece for piece in self._untrained(copies=True) if piece.name in tensors.tensors]
        for piece in [*self.engine.pieces(copies=True), *untrained]:
            tensors.require(piece.name, piece.full_shape)
            tensors.read_into(piece.name, piece.offset, piece.values)
        self.engine.adopt_pieces(checkpoint.record.updates)

    def _metrics(self, tally: Tally, step: int) -> Metrics:
        metrics = None
        if self.mesh.last:
            objectives = self.stage.objectives
            metrics = tally.metrics(objectives.weights(tally.counts, step), self._sum_replicas)
            for name, objective in objectives.members().items():
                if objective.config.schedule and not tally.diagnose:
                    metrics[f"weight/{name}"] = objective.config.weight_at(step)
        return self.mesh.from_last_stage(metrics)

    def _sum_replicas(self, values: Tensor) -> Tensor:
        if self.mesh.replicas > 1:
            dist.all_reduce(values, group=self.mesh.data_group)
        return values


def corpus_of(mixture: Mixture, vocab_size: int) -> Corpus:
    """The counts of a corpus as large as all the sources together, in which each has its share by weight."""
    counts = [source.dataset.manifest.splits["train"] for source in mixture.sources]
    total = sum(each.tokens for each in counts)
    factors = [source.share * total / each.tokens for source, each in zip(mixture.sources, counts, strict=True)]
    frequencies = [source.dataset.frequencies() for source in mixture.sources]

    def blend(arrays: Iterable[Ints], size: int) -> Tensor:
        blended = torch.from_numpy(np.array(factors) @ np.stack(list(arrays)))
        return torch.nn.functional.pad(blended, (0, size - len(blended)))  # an imported model may have spare ids

    return Corpus(
        blend((each.tokens for each in frequencies), vocab_size),
        blend((each.documents for each in frequencies), vocab_size),
        sum(factor * each.documents for factor, each in zip(factors, counts, strict=True)),
        blend((each.targets for each in frequencies), mixture.seq_len + 1),
    )
