"""One rank's view of a run: build the model, take a step, validate, save and restore."""

import math
from collections.abc import Callable, Iterable, Iterator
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
from ..config.loading import model_spec
from ..engine.backends import settled
from ..engine.pipeline import Engine
from ..engine.stage import Stage, Unit
from ..model.initialize import initialize
from ..objectives.base import Corpus
from ..objectives.tally import Tally
from ..parallel.layers import Placement, placements
from ..parallel.mesh import Mesh
from .feed import Feed
from .run import Run
from .schedule import learning_rate
from .skipping import Skipping
from .tasks import Tasks

Metrics = dict[str, float]


class Trainer:
    """Every rank makes the same calls, and gets the same figures back."""

    def __init__(
        self, run: Run, mesh: Mesh, teacher: Checkpoint | None = None, resume: Checkpoint | None = None
    ) -> None:
        self.run, self.mesh, recipe = run, mesh, run.recipe
        self.description = run.description(teacher)
        shape, layout = teacher.record.run.model if teacher else None, recipe.parallel
        self.spec = spec = model_spec(recipe, run.model, run.mixture.seq_len, shape)
        self.speed = settled(recipe.speed, mesh.device, run.dtype, [run.model, shape or run.model])
        corpus = corpus_of(run.mixture, run.model.vocab_size) if mesh.last and recipe.objectives else None
        split = spec.cost.split(mesh.route, layout.split)
        self.stage = Stage(spec, self.speed, mesh.route, split, mesh.tensor, layout.sequence, corpus)
        self.frozen: list[Piece] = []  # this rank's part of a frozen backbone as it came, before any rounding to bf16
        fill = self._filler(teacher, resume)
        self.engine = Engine(self.stage, mesh, recipe.train, recipe.optimizer, layout.zero, fill)
        if resume is not None:
            self._restore(resume)
        self.feed = Feed(run, mesh, spec.teacher_dim * spec.stored_states)
        self.skipping = Skipping(recipe.train)
        if resume is not None:
            self.skipping = Skipping(recipe.train, resume.record.recent_norms, resume.record.skipped_in_a_row)
        self.tasks = Tasks(run, mesh.device)
        self.saver = Saver(recipe, dist.get_rank(), dist.get_world_size())

    def step(self, step: int) -> Metrics:
        self.saver.check()
        lr = learning_rate(self.run.recipe.optimizer, step, self.run.last_step)
        micro_batches, tally = self.feed.train(step), Tally()
        grad_norm = self.engine.train(micro_batches, step, tally, lr, self.skipping.limit)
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
                    self.engine.evaluate(self.feed.validation(number, batch), batch, tally)
                by_source[source.name] = (source.share, self._metrics(tally, step))
        metrics: Metrics = {}
        for name, (share, figures) in by_source.items():
            share /= sum(each for each, _ in by_source.values())
            for key, value in figures.items():
                metrics[f"val/{key}"] = metrics.get(f"val/{key}", 0) + share * value
                if len(self.run.mixture.sources) > 1:
                    metrics[f"val/source/{name}/{key}"] = value
        return metrics | self.tasks.metrics(
            chain(self.engine.optimizer.pieces(copies=False), self.frozen, self._untrained(False)), step
        )

    def compile_validation(self) -> None:
        """Run one batch of it now, so that a compiler's failure or delay does not come hours into the run."""
        sources = [number for number, source in enumerate(self.run.mixture.sources) if source.val]
        if sources and self.speed.compile:
            self.engine.evaluate(self.feed.validation(sources[0], 0), 0, Tally(diagnose=True))

    def save(self, step: int) -> None:
        """The files are written while training goes on."""
        record = Record(
            step=step,
            updates=self.engine.optimizer.updates,
            run=self.description,
            files={},
            recent_norms=list(self.skipping.recent_norms),
            skipped_in_a_row=self.skipping.in_a_row,
        )
        self.saver.start(record, [*self.engine.optimizer.pieces(copies=False), *self.frozen, *self._untrained(False)])

    def close(self) -> None:
        """Once this returns, on any rank, the last checkpoint is published."""
        self.saver.wait()
        dist.barrier()
        self.feed.close()
        self.engine.close()

    def _filler(self, teacher: Checkpoint | None, resume: Checkpoint | None) -> Callable[[Unit], None]:
        """Return what gives a unit its first weights. `_restore` then overwrites all that a checkpoint has trained."""
        recipe, imported = self.run.recipe, self.run.imported
        teachers = teacher.tensors() if teacher else None
        files = resume.tensors() if resume else open_weights(imported.folder) if imported else None

        def fill(unit: Unit) -> None:
            if unit.of_teacher and teachers:
                load_weights(unit.module, teachers, WEIGHT + unit.name)
            elif files is None or unit.name.startswith("objectives."):
                initialize(unit.module, recipe.seed, recipe.model.init_std, unit.name)
            elif recipe.model.frozen or not resume:
                load_weights(unit.module, files, WEIGHT * bool(resume) + unit.name)
                for place in placements(unit.module, WEIGHT + unit.name) if recipe.model.frozen else ():
                    if self._saves(place):
                        values = place.parameter.data.to(getattr(torch, self.description.export_dtype))
                        self.frozen.append(Piece(place.name, place.full_shape, place.offset, values))

        return fill

    def _saves(self, place: Placement) -> bool:
        """Say whether this rank is the one that saves a parameter which the optimizer does not hold."""
        return self.mesh.data.rank == 0 and (place.sharded or self.mesh.tensor.rank == 0)

    def _untrained(self, copies: bool) -> Iterator[Piece]:
        """The objectives' parameters that get no gradient, and so are unknown to the optimizer."""
        for place in placements(self.stage.objectives, f"{WEIGHT}objectives") if self.mesh.last else ():
            if not place.parameter.requires_grad and (copies or self._saves(place)):
                yield Piece(place.name, place.full_shape, place.offset, place.parameter.data)

    def _restore(self, checkpoint: Checkpoint) -> None:
        tensors = checkpoint.tensors()
        untrained = [piece for piece in self._untrained(copies=True) if piece.name in tensors.tensors]
        for piece in [*self.engine.optimizer.pieces(copies=True), *untrained]:
            tensors.require(piece.name, piece.full_shape)
            tensors.read_into(piece.name, piece.offset, piece.values)
        self.engine.optimizer.adopt_pieces(checkpoint.record.updates)

    def _metrics(self, tally: Tally, step: int) -> Metrics:
        metrics = None
        if self.mesh.last:
            objectives = self.stage.objectives
            metrics = tally.metrics(objectives.weights(tally.counts, step), self.mesh.data.reduce_)
            for name, objective in objectives.members().items():
                if objective.config.schedule and not tally.diagnose:
                    metrics[f"weight/{name}"] = objective.config.weight_at(step)
        return self.mesh.from_last_stage(metrics)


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
