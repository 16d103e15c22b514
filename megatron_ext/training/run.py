"""Resolves a training run: a recipe together with the data that it was checked against."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.mixture import Mixture
from data_pipeline.load.order import Order
from data_pipeline.tokenizer import Tokenizer

from ..checkpoint.pretrained import Imported, check_import, origin_of
from ..checkpoint.store import Checkpoint, RunDescription
from ..config.checks import check_row_length, check_tensor_split
from ..config.model import LlamaConfig
from ..config.recipe import Data, Recipe, Train
from ..engine.spec import ModelSpec, dtype_of
from ..model.streams import Encoder
from ..objectives.chosen import declared_streams, given_streams
from ..objectives.ntp import NextToken
from ..objectives.registry import BUILT_IN, chosen_objectives, code_checksum
from ..runs.directory import RECORD, STEP, RunDirectory
from ..runs.history import read_history
from ..runs.identity import IMPORTED, differences, experiment_of
from ..runs.lineage import Lineage
from .schedule import learning_rate, length_at


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    mixture: Mixture
    model: LlamaConfig
    imported: Imported | None
    plugins: dict[str, str]  # the checksum of each plug-in's code
    lineage: Lineage = field(default_factory=Lineage)
    inherited: dict[str, bytes] | None = None  # a branch's tokenizer files, which may hold a chat template

    @classmethod
    def plan(cls, recipe: Recipe) -> "Run":
        mixture = open_mixture(recipe.data, recipe.validation.rows)
        for source in mixture.sources:
            source.dataset.check()
        chosen = chosen_objectives(recipe.objectives, recipe.plugins)
        for name, (_, config) in chosen.items():
            for key, distance in config.distances().items():
                if distance >= mixture.seq_len:
                    raise InputError(f"objectives.{name}.{key}: rows have only {mixture.seq_len} tokens; lower it")
        check_row_length(recipe, mixture.seq_len)
        dataset = mixture.sources[0].dataset
        imported = check_import(origin, dataset) if (origin := origin_of(recipe)) else None
        if imported and origin != recipe.model.init_from:  # a stand-in's weights are not the source's
            imported = replace(imported, weights=None)
        vocab_size = imported.vocab_size if imported else dataset.manifest.tokenizer.vocab_size
        count_steps(recipe.train, mixture.seq_len, mixture.rows)  # which refuses a budget of less than a step
        mixture.chat_template()
        plugins = {
            name: code_checksum(kind) for name, (kind, _) in chosen.items() if kind not in (NextToken, *BUILT_IN)
        }
        for name, stream in declared_streams(chosen, model := recipe.model.sized(vocab_size)).items():
            if isinstance(stream, Encoder):
                check_tensor_split(stream.model, recipe.parallel.tp, f"objectives.{name}")
        return cls(recipe, mixture, model, imported, plugins)

    @cached_property
    def last_step(self) -> int:
        return count_steps(self.recipe.train, self.mixture.seq_len, self.mixture.rows, self.lineage)

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.recipe.run_dir)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.mixture.sources[0].dataset.tokenizer()

    @property
    def trains_backbone(self) -> bool:
        return bool(self.last_step) and not self.recipe.model.frozen

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the files that go into each checkpoint, and from there into the export."""
        ours, chat = self.tokenizer, self.mixture.chat_template()
        files = self.inherited or (
            self.imported.tokenizer_files(ours, self.trains_backbone) if self.imported else ours.files()
        )
        return chat.added_to(files, ours) if chat and self.trains_backbone else files

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.recipe.train.precision)

    @property
    def step_tokens(self) -> int:
        return self.recipe.train.global_batch * self.mixture.seq_len

    def learning_rate(self, step: int) -> float:
        length = length_at(step, self.recipe.train.earlier_lengths, self.last_step)
        return learning_rate(self.recipe.optimizer, step, length)

    def order(self) -> Order:
        train = self.recipe.train
        return self.mixture.order(train.global_batch, self.recipe.seed, train.skip_batches, self.lineage.stretches)

    def tokens_at(self, step: int) -> int:
        return self.lineage.tokens_at(step, self.step_tokens)

    def experiment(self) -> dict[str, Any]:
        contents = {f"plugins.{name}": code for name, code in self.plugins.items()}
        contents |= {IMPORTED: self.imported.weights} if self.imported and self.imported.weights else {}
        return experiment_of(self.recipe, self.mixture) | contents

    def description(self, teacher: Checkpoint | None, parent: tuple[int, str] | None) -> RunDescription:
        untrained_import = None if self.trains_backbone else self.imported
        lengths = [self.mixture.seq_len, *(each.seq_len for each in self.lineage.stretches)]
        return RunDescription(
            model=self.model,
            seq_len=max(*lengths, self.imported.context if self.imported else 0),
            tokenizer=self.mixture.sources[0].dataset.manifest.tokenizer.fingerprint,
            reverse=self.recipe.data.reverse,
            last_step=self.last_step,
            earlier_lengths=self.recipe.train.earlier_lengths,
            export_dtype=untrained_import.dtype if untrained_import else str(self.dtype).removeprefix("torch."),
            objectives=self.recipe.objectives,
            teacher=teacher.id if teacher else None,
            experiment=self.experiment(),
            parent=parent,
            lineage=self.lineage,
            row_length=self.mixture.seq_len,
            shares=self.mixture.shares,
        )

    def branched_at(self, step: int) -> "Run":
        """Return the run with a `branch_from` that names the parent's checkpoint, since the parent may go on."""
        return replace(self, recipe=self.recipe.model_copy(update={"branch_from": _at(self.recipe.branch_from, step)}))

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        before, parent = checkpoint.record.run.experiment, checkpoint.record.run.parent
        changes = differences(before, self.experiment())
        same_place = parent and _at(before["branch_from"], parent[0]) == _at(self.recipe.branch_from, parent[0])
        if "branch_from" in changes and (same_place or self._has_parent(parent)):
            del changes["branch_from"]
        if changes:
            raise InputError(
                f"{'; '.join(changes.values())}; that changes the experiment in {self.directory.path}, "
                "so undo it or use a new run_dir"
            )

    def _has_parent(self, parent: tuple[int, str] | None) -> bool:
        """Say whether `branch_from` is where the parent has moved. It may have pruned that checkpoint since."""
        if not self.recipe.branch_from:
            return False
        path = Path(self.recipe.branch_from)
        run = RunDirectory.containing(path)
        folder = run.checkpoint(parent[0]) if parent and run.path == path else path
        if not (folder / RECORD).exists():
            # A branch's history begins as a copy of its parent's.
            last = parent[0] if parent else 1
            theirs, ours = (list(islice(read_history(each.metrics), last)) for each in (run, self.directory))
            return run.exists and theirs == ours
        return parent is None or Checkpoint.open(folder).id == parent[1]


def _at(source: str | None, step: int) -> str | None:
    """Name the checkpoint of `step` in the run at `source`, unless `source` is a checkpoint itself."""
    if source is None or Path(source).match(STEP) or Path(source, RECORD).exists():
        return source
    return str(RunDirectory(source).checkpoint(step))


def open_mixture(data: Data, validation_rows: int) -> Mixture:
    named = {name: (each.path, each.weight) for name, each in data.mixture.items()} or {"main": (data.path or "", 1.0)}
    datasets = {name: (Dataset.open(path, data.cache), weight) for name, (path, weight) in named.items()}
    return Mixture.of(datasets, data.unique_tokens, data.subset_seed, validation_rows)


def count_steps(train: Train, seq_len: int, epoch_rows: int, lineage: Lineage | None = None) -> int:
    """Return the number of steps. Epochs and tokens are budgets: the run takes the whole steps that fit."""
    if train.steps is not None:
        return train.steps
    if lineage and lineage.stretches:
        if train.tokens is None:
            raise InputError("train.epochs: they cannot be counted across a change of data; set train.steps or tokens")
        return lineage.step + (train.tokens - lineage.stretches[-1].tokens) // (train.global_batch * seq_len)
    if train.tokens is not None:
        key, rows = "tokens", Fraction(train.tokens, seq_len)
    else:
        key, rows = "epochs", Fraction(str(train.epochs)) * epoch_rows
    if rows < train.global_batch:
        raise InputError(f"train.{key}: that is {int(rows)} rows, less than one step of {train.global_batch}; raise it")
    batches = rows // train.global_batch
    if key == "epochs":  # a skipped batch must not push the run into one epoch more
        batches -= sum(len(range(first, min(last, batches) + 1)) for first, last in train.skip_batches)
    return batches


def model_spec(recipe: Recipe, model: LlamaConfig, seq_len: int, teacher: LlamaConfig | None) -> ModelSpec:
    objectives, stored = chosen_objectives(recipe.objectives, recipe.plugins), recipe.teacher.states == "stored"
    train, given = recipe.train, given_streams(teacher, recipe.teacher.layer, stored)
    return ModelSpec(model, objectives, seq_len, train.precision, recipe.seed, recipe.model.frozen, given, train.z_loss)
