"""One training run, fully resolved: a recipe together with the data that it was checked against."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError
from data_pipeline.mixture import Mixture
from data_pipeline.order import Order

from ..checkpoint.store import Checkpoint, Description
from ..config.checks import check_row_length
from ..config.recipe import Recipe, Train
from ..model.config import LlamaConfig
from .imported import Imported, check_import

# A resumed run may change these.
FREE_KEYS: dict[str, Any] = {
    **dict.fromkeys(
        ("run_dir", "plugins", "parallel", "speed", "validation", "checkpoint", "evaluation", "wandb"), True
    ),
    "train": {"steps", "epochs", "tokens", "micro_batch", "max_skipped", "max_minutes", "hang_minutes"},
    "data": {"path", "mixture", "prepare", "testbed", "cache_dir", "cache_limit"},
    "teacher": {"path", "states", "states_path", "seed", "model", "data", "train", "optimizer", "parallel"},
}


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    mixture: Mixture
    model: LlamaConfig
    last_step: int
    imported: Imported | None

    @classmethod
    def plan(cls, recipe: Recipe) -> "Run":
        mixture = open_mixture(recipe)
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
    def folder(self) -> Path:
        return Path(self.recipe.run_dir)

    @property
    def tokenizer(self) -> str:
        return self.mixture.sources[0].dataset.manifest.tokenizer.fingerprint

    @property
    def dtype(self) -> torch.dtype:
        return self.recipe.train.dtype

    @property
    def step_tokens(self) -> int:
        return self.recipe.train.global_batch * self.mixture.seq_len

    def order(self) -> Order:
        return self.mixture.order(self.recipe.train.global_batch, self.recipe.seed, self.recipe.train.skip_batches)

    def experiment(self) -> dict[str, Any]:
        """By dotted key, everything that decides the result but the run's length."""
        tree = self.recipe.model_dump(mode="json", exclude=FREE_KEYS)
        tree["train"]["clip"] = self.recipe.train.clip or None
        contents = [[source.dataset.manifest.id, round(source.share, 12)] for source in self.mixture.sources]
        return {"objectives": sorted(self.recipe.objectives), "data.path": contents, **flatten(tree)}

    def description(self, teacher: Checkpoint | None) -> Description:
        dtype = str(self.dtype).removeprefix("torch.")
        untouched = self.imported and (self.recipe.model.frozen or not self.last_step)
        return Description(
            model=self.model,
            seq_len=max(self.mixture.seq_len, self.imported.context if self.imported else 0),
            tokenizer=self.tokenizer,
            reverse=self.recipe.data.reverse,
            last_step=self.last_step,
            export_dtype=self.imported.dtype if self.imported and untouched else dtype,
            adds_bos=self.imported.adds_bos if self.imported and untouched else True,
            objectives=self.recipe.objectives,
            teacher=teacher.id if teacher else None,
            experiment=self.experiment(),
        )

    def changes_since(self, checkpoint: Checkpoint) -> dict[str, str]:
        """By key, how this experiment differs from the checkpoint's."""
        now = self.experiment()
        # A key that the checkpoint's release did not have yet was off.
        unset = {key: None for key, value in now.items() if value and not key.startswith("objectives.")}
        before = unset | checkpoint.record.run.experiment
        return {
            key: f"{key}: {'other data' if key == 'data.path' else f'{before[key]} -> {now[key]}'}"
            for key in now
            if key in before and before[key] != now[key]
        }

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        if changes := self.changes_since(checkpoint):
            raise InputError(
                f"{'; '.join(changes.values())}; that changes the experiment in {self.folder}, "
                "so undo it or use a new run_dir"
            )


def open_mixture(recipe: Recipe) -> Mixture:
    data = recipe.data
    named = {name: (source.path, source.weight) for name, source in data.mixture.items()}
    datasets = {
        name: (Dataset.open(path, data.cache), weight)
        for name, (path, weight) in (named or {"main": (data.path or "", 1.0)}).items()
    }
    return Mixture.of(datasets, data.unique_tokens, data.subset_seed, recipe.validation.rows)


def count_steps(train: Train, seq_len: int, epoch_rows: int) -> int:
    """Epochs and tokens are budgets: the run takes the whole steps that fit."""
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


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        # Deeper sections stay whole, so that one which appears or goes counts as a change.
        opened = isinstance(value, dict) and prefix in ("", "objectives.")
        flat |= flatten(value, f"{prefix}{key}.") if opened else {prefix + key: value}
    return flat
