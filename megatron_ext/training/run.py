"""Resolves a training run: a recipe together with the data that it was checked against."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.mixture import Mixture
from data_pipeline.load.order import Order

from ..checkpoint.pretrained import Imported, check_import
from ..checkpoint.store import Checkpoint, RunDescription
from ..config.checks import check_row_length
from ..config.model import LlamaConfig
from ..config.recipe import Data, Recipe, Train
from ..engine.spec import ModelSpec, dtype_of
from ..objectives.registry import chosen_objectives
from ..runs.directory import RunDirectory
from ..runs.identity import differences, experiment_of


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    mixture: Mixture
    model: LlamaConfig
    last_step: int
    imported: Imported | None

    @classmethod
    def plan(cls, recipe: Recipe) -> "Run":
        mixture = open_mixture(recipe.data, recipe.validation.rows)
        for source in mixture.sources:
            source.dataset.check()
        for name, settings in recipe.objectives.items():
            if isinstance(horizon := settings.get("horizon"), int) and horizon >= mixture.seq_len:
                raise InputError(f"objectives.{name}.horizon: rows have only {mixture.seq_len} tokens; lower it")
        check_row_length(recipe, mixture.seq_len)
        dataset = mixture.sources[0].dataset
        imported = check_import(recipe.model.init_from, dataset) if recipe.model.init_from else None
        vocab_size = imported.vocab_size if imported else dataset.manifest.tokenizer.vocab_size
        steps = count_steps(recipe.train, mixture.seq_len, mixture.rows)
        return cls(recipe, mixture, recipe.model.sized(vocab_size), steps, imported)

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.recipe.run_dir)

    @property
    def tokenizer(self) -> str:
        return self.mixture.sources[0].dataset.manifest.tokenizer.fingerprint

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.recipe.train.precision)

    @property
    def step_tokens(self) -> int:
        return self.recipe.train.global_batch * self.mixture.seq_len

    def order(self) -> Order:
        return self.mixture.order(self.recipe.train.global_batch, self.recipe.seed, self.recipe.train.skip_batches)

    def experiment(self) -> dict[str, Any]:
        return experiment_of(self.recipe, self.mixture)

    def description(self, teacher: Checkpoint | None) -> RunDescription:
        untrained_import = self.imported if self.recipe.model.frozen or not self.last_step else None
        return RunDescription(
            model=self.model,
            seq_len=max(self.mixture.seq_len, self.imported.context if self.imported else 0),
            tokenizer=self.tokenizer,
            reverse=self.recipe.data.reverse,
            last_step=self.last_step,
            export_dtype=untrained_import.dtype if untrained_import else str(self.dtype).removeprefix("torch."),
            adds_bos=untrained_import.adds_bos if untrained_import else True,
            objectives=self.recipe.objectives,
            teacher=teacher.id if teacher else None,
            experiment=self.experiment(),
        )

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        if changes := differences(checkpoint.record.run.experiment, self.experiment()):
            raise InputError(
                f"{'; '.join(changes.values())}; that changes the experiment in {self.directory.path}, "
                "so undo it or use a new run_dir"
            )


def open_mixture(data: Data, validation_rows: int) -> Mixture:
    named = {name: (each.path, each.weight) for name, each in data.mixture.items()} or {"main": (data.path or "", 1.0)}
    datasets = {name: (Dataset.open(path, data.cache), weight) for name, (path, weight) in named.items()}
    return Mixture.of(datasets, data.unique_tokens, data.subset_seed, validation_rows)


def count_steps(train: Train, seq_len: int, epoch_rows: int) -> int:
    """Return the number of steps. Epochs and tokens are budgets: the run takes the whole steps that fit."""
    if train.steps is not None:
        return train.steps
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
    train, frozen, layer = recipe.train, recipe.model.frozen, recipe.teacher.layer
    return ModelSpec(
        model, objectives, seq_len, train.precision, recipe.seed, frozen, teacher, layer, stored, train.z_loss
    )
