"""Builds one rank's part of the model, and runs its training steps and validation."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import Diverged
from data_pipeline.load.mixture import Mixture
from data_pipeline.rows import Ints

from ..checkpoint.saving import TensorShard
from ..checkpoint.store import WEIGHT, Checkpoint, CheckpointMetadata
from ..config.recipe import Train
from ..engine.backends import check_fp8, resolve_backends
from ..engine.pipeline import Engine
from ..engine.stage import Stage
from ..objectives.accumulator import LossAccumulator
from ..objectives.base import Corpus
from ..objectives.chosen import predictor_of
from ..parallel.layers import placements
from ..parallel.mesh import Mesh
from .batches import BatchLoader
from .first_weights import FirstWeights, saves
from .run import Run, model_spec

WINDOW = 64
MIN_HISTORY = 8
Metrics = dict[str, float]


class SpikeSkipper:
    """Skips steps whose gradient norm is not finite, or over `spike_factor` times the median of recent applied ones."""

    def __init__(self, config: Train, recent_norms: Iterable[float] = (), in_a_row: int = 0) -> None:
        self.config, self.recent_norms, self.in_a_row = config, deque(recent_norms, WINDOW), in_a_row

    @property
    def limit(self) -> float:
        if self.config.spike_factor is None or len(self.recent_norms) < MIN_HISTORY:
            return math.inf
        return self.config.spike_factor * statistics.median(self.recent_norms)

    def skipped(self, norm: float) -> bool:
        """Record a step's gradient norm, and return whether the step was skipped. Call this once for each step."""
        skipped = not math.isfinite(norm) or norm > self.limit
        self.in_a_row = self.in_a_row + 1 if skipped else 0
        if norm and not skipped:
            self.recent_norms.append(norm)
        return skipped

    def check(self) -> None:
        if self.in_a_row > self.config.max_skipped:
            raise Diverged(
                f"train.max_skipped: {self.in_a_row} steps in a row had a gradient that spiked or was not finite; "
                "branch from a checkpoint with a lower optimizer.lr, or with train.skip_batches"
            )


class Trainer:
    """Trains one rank's part of a run. Every rank makes the same calls, and gets the same metrics back."""

    def __init__(self, run: Run, device: torch.device, teacher: Checkpoint | None, resume: Checkpoint | None) -> None:
        recipe, self.run, self.step = run.recipe, run, resume.record.step if resume else 0
        self.stop_reason = ""  # a callback sets it, on every rank in the same step
        self.mesh = mesh = Mesh.create(recipe.parallel, device)
        self.description = run.description(teacher, resume.record.run.parent if resume else None)
        shape, layout = teacher.record.run.model if teacher else None, recipe.parallel
        self.spec = spec = replace(model_spec(recipe, run.model, run.mixture.seq_len, shape), joined=run.lineage.joined)
        self.description.token_flops = spec.cost.total
        if recipe.train.precision == "fp8":
            check_fp8(mesh.device)
        shapes = [stream.model for stream in spec.encoders.values()]
        self.speed = resolve_backends(recipe.speed, mesh.device, run.dtype, [run.model, *shapes])
        corpus = corpus_of(run.mixture, run.model.vocab_size) if mesh.last and recipe.objectives else None
        split = spec.cost.split(mesh.pipeline, layout.split)
        self.stage = Stage(spec, self.speed, mesh.pipeline, split, mesh.tensor, layout.sequence, corpus)
        self.first_weights = fill = FirstWeights(run, mesh, self.description.export_dtype, teacher, resume)
        self.engine = Engine(self.stage, mesh, recipe.train, recipe.optimizer, layout.zero, fill)
        reverse = recipe.data.reverse
        self.batches = BatchLoader(run.mixture, run.order(), mesh, spec, recipe.train, run.last_step, reverse)
        self.skipper = SpikeSkipper(recipe.train)
        self.heads_imported = mesh.from_last_stage(fill.fates) if run.imported and not resume else None
        if resume is not None:
            self._restore(resume)
            self.skipper = SpikeSkipper(recipe.train, resume.record.recent_norms, resume.record.skipped_in_a_row)

    def train_step(self) -> Metrics:
        step = self.step = self.step + 1
        lr = self.run.learning_rate(step)
        micro_batches, accumulator = self.batches.train(step), LossAccumulator()
        grad_norm = self.engine.train(micro_batches, step, accumulator, lr, self.skipper.limit)
        skipped = {"skipped": True} if self.skipper.skipped(grad_norm) else {}
        position = {"step": step, "tokens": self.run.tokens_at(step)}
        return position | self._metrics(accumulator) | {"grad_norm": grad_norm, "lr": lr, **skipped}

    def is_due(self, every: int) -> bool:
        """Say whether this step is the last, or a multiple of `every` where that is not 0."""
        return self.step == self.run.last_step or (every > 0 and self.step % every == 0)

    def validate(self) -> Metrics:
        """Return the validation metrics of each source and, under `val/`, their weighted mean."""
        by_source, lone_eos = {}, self._lone_eos()
        for number, source in enumerate(self.run.mixture.sources):
            if source.val:
                accumulator = LossAccumulator(True, lone_eos)
                for batch in range(math.ceil(len(source.val) / self.run.recipe.train.global_batch)):
                    # Counted from 0, not by the step, so that an objective's random draws repeat at each validation.
                    self.engine.evaluate(self.batches.validation(number, batch), batch, accumulator)
                by_source[source.name] = (source.share, self._metrics(accumulator))
        metrics: Metrics = {}
        for name, (share, figures) in by_source.items():
            share /= sum(each for each, _ in by_source.values())
            for key, value in figures.items():
                metrics[f"val/{key}"] = metrics.get(f"val/{key}", 0) + share * value
                if len(self.run.mixture.sources) > 1:
                    metrics[f"val/source/{name}/{key}"] = value
        return metrics

    def compile_validation(self) -> None:
        """Run one validation batch now, so that a compiler's failure or delay does not come hours into the run."""
        sources = [number for number, source in enumerate(self.run.mixture.sources) if source.val]
        if sources and self.speed.compile:
            self.engine.evaluate(self.batches.validation(sources[0], 0), 0, LossAccumulator(diagnose=True))

    def shards(self) -> list[TensorShard]:
        """List views of all that this rank saves. Each element of the model is on just one rank."""
        return [*self.engine.optimizer.shards(copies=False), *self.first_weights.frozen, *self._untrained(copies=False)]

    def metadata(self) -> CheckpointMetadata:
        return CheckpointMetadata(
            step=self.step,
            updates=self.engine.optimizer.updates,
            run=self.description,
            files={},
            recent_norms=list(self.skipper.recent_norms),
            skipped_in_a_row=self.skipper.in_a_row,
        )

    def close(self) -> None:
        self.batches.close()
        self.engine.close()

    def _lone_eos(self) -> Mapping[str, Tensor] | None:
        """Return the streams' states that a predictor decodes with, from a pass through the pipeline."""
        if not predictor_of(self.spec.objectives):
            return None
        self.engine.evaluate(self.batches.of_one_token(self.run.tokenizer.eos), 0, accumulator := LossAccumulator())
        return accumulator.first_end

    def _untrained(self, copies: bool) -> Iterator[TensorShard]:
        """Yield the objectives' parameters that get no gradient, and so are unknown to the optimizer."""
        for place in placements(self.stage.objectives, f"{WEIGHT}objectives") if self.mesh.last else ():
            if not place.parameter.requires_grad and (copies or saves(self.mesh, place)):
                yield TensorShard(place.name, place.full_shape, place.offset, place.parameter.data)

    def _restore(self, checkpoint: Checkpoint) -> None:
        tensors = checkpoint.tensors()
        untrained = [shard for shard in self._untrained(copies=True) if shard.name in tensors.tensors]
        new = [f"/objectives.{name}." for name, each in self.spec.joined.items() if each.step == self.step]
        for shard in [*self.engine.optimizer.shards(copies=True), *untrained]:
            if not any(prefix in shard.name for prefix in new):
                tensors.require(shard.name, shard.full_shape)
                tensors.read_into(shard.name, shard.offset, shard.values)
        self.engine.optimizer.adopt_shards(checkpoint.record.updates)

    def _metrics(self, accumulator: LossAccumulator) -> Metrics:
        metrics = None
        if self.mesh.last:
            objectives = self.stage.objectives
            metrics = accumulator.metrics(objectives.weights(accumulator.counts, self.step), self.mesh.data.reduce_)
            for name, objective in objectives.members().items():
                if objective.config.schedule and not accumulator.diagnose:
                    metrics[f"weight/{name}"] = objective.config.weight_at(self.step)
        return self.mesh.from_last_stage(metrics)


def corpus_of(mixture: Mixture, vocab_size: int) -> Corpus:
    """Return the counts of a corpus as large as all the sources together, each with its share by weight."""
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
