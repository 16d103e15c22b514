"""A recipe's sizes: parameters, steps, FLOPs and checkpoints."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError
from data_pipeline.manifest import MANIFEST
from data_pipeline.storage import is_remote
from data_pipeline.tokenizer import load_tokenizer

from ..checkpoint.hugging_face import read_config
from ..checkpoint.store import RECORD, Checkpoint, checkpoint_folders
from ..config.checks import check_sequence_split
from ..config.loading import chosen_objectives, needs_teacher, recipe_cost, teacher_recipe
from ..config.recipe import DEFAULT_VOCABULARY, Recipe
from ..model.config import LlamaConfig, Shape, Speed
from ..objectives.base import Context, Corpus
from ..parallel.stages import Cost, Route, Split
from ..parallel.tensor import SequenceGroup, TensorGroup
from ..training.job import teacher_path
from ..training.preparing import with_data_path
from ..training.run import count_steps
from ..training.stage import Stage


def elements(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module else 0


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe
    model: LlamaConfig
    seq_len: int
    rows: int | None  # that the run may use, if known
    teacher: LlamaConfig | None

    @classmethod
    def of(
        cls, recipe: Recipe, teacher: Recipe | None = None, vocab_size: int | None = None, seq_len: int | None = None
    ) -> "Blueprint":
        """`teacher` is the recipe of one that another job is yet to train."""
        rows = None
        if not (vocab_size and seq_len):
            found_vocabulary, found_length, rows = _data_sizes(recipe)
            vocab_size, seq_len = vocab_size or found_vocabulary, seq_len or found_length
        if recipe.model.init_from:
            vocab_size = read_config(recipe.model.init_from).vocab_size
        check_sequence_split(recipe, seq_len)
        rows = recipe.data.unique_tokens // seq_len if recipe.data.unique_tokens else rows
        shape = (teacher.model if teacher else _teacher_shape(recipe)) if needs_teacher(recipe) else None
        return cls(recipe, recipe.model.sized(vocab_size), seq_len, rows, shape.sized(vocab_size) if shape else None)

    def stage_one(self) -> "Blueprint":
        recipe = teacher_recipe(self.recipe)
        if self.recipe.teacher.data:
            return Blueprint.of(recipe, None, self.model.vocab_size, self.seq_len)
        return replace(self, recipe=recipe, model=recipe.model.sized(self.model.vocab_size), teacher=None)

    @property
    def steps(self) -> int | None:
        """None for epochs over data that is not made yet."""
        if self.recipe.train.epochs and self.rows is None:
            return None
        return count_steps(self.recipe.train, self.seq_len, self.rows or 0)

    @property
    def tokens(self) -> int | None:
        return self.steps and self.steps * self.recipe.train.global_batch * self.seq_len

    @cached_property
    def cost(self) -> Cost:
        return recipe_cost(self.recipe, self.model, self.seq_len, self.teacher)

    @cached_property
    def parameters(self) -> dict[str, int]:
        whole = self.build(Route(), self.cost.split(Route()))
        heads, total = elements(whole.objectives), elements(whole)
        return {"backbone": total - heads, "objectives": heads, "total": total}

    @property
    def checkpoint_bytes(self) -> int:
        """fp32 weights and Adam's two moments."""
        return 12 * self.parameters["total"] - 8 * self.parameters["backbone"] * self.recipe.model.frozen

    @property
    def checkpoints_kept(self) -> int:
        """At the most, with the one that is being written."""
        settings, steps = self.recipe.checkpoint, self.steps or 0
        kept = settings.keep + 1 + (steps // settings.keep_every if settings.keep_every else 0)
        return min(kept, 2 + (steps // settings.every if settings.every else 0)) if steps else kept

    def build(
        self, route: Route, split: Split, tp: int = 1, sequence: bool = False, speed: Speed | None = None
    ) -> Stage:
        """One rank's part of the model, on the meta device."""
        group, width = TensorGroup(0, tp), self.teacher.dim if self.teacher else 0
        corpus = Corpus.uniform(self.model.vocab_size, self.seq_len)
        context = Context(self.model, group, 0, width, corpus, speed or Speed())
        layer_group = SequenceGroup(0, tp) if sequence and tp > 1 else None
        stage = Stage(context, chosen_objectives(self.recipe), route, split, torch.device("meta"), layer_group)
        if self.teacher and self.cost.teacher_layers:
            stage.add_teacher(self.teacher, self.recipe.teacher.layer).model.to(self.recipe.train.dtype)
        for part in stage.backbone().values():
            part.requires_grad_(not self.recipe.model.frozen)
        return stage.to(self.recipe.train.dtype)


def _data_sizes(recipe: Recipe) -> tuple[int, int, int | None]:
    """The vocabulary, the row length and, if all the datasets are made, their rows."""
    data = with_data_path(recipe).data
    sources = [(each.path, each.prepare) for each in data.mixture.values()] or [(data.path or "", data.prepare)]
    made = [
        Dataset.open(path, data.cache).manifest
        for path, prepare in sources
        if (prepare is None if is_remote(path) else (Path(path) / MANIFEST).exists())
    ]
    if made:
        rows = sum(manifest.splits["train"].rows for manifest in made) if len(made) == len(sources) else None
        return made[0].tokenizer.vocab_size, made[0].seq_len, rows
    if data.testbed:
        return len(data.testbed.vocabulary), data.testbed.seq_len, None
    if (prepare := next((prepare for _, prepare in sources if prepare), None)) is None:
        raise InputError(f"data.path: {sources[0][0]} is no dataset yet; make it, or give --vocab-size and --seq-len")
    if prepare.tokenizer and prepare.vocab_size == DEFAULT_VOCABULARY:
        return load_tokenizer(prepare.tokenizer).vocab_size, prepare.seq_len, None
    return prepare.vocab_size, prepare.seq_len, None


def _teacher_shape(recipe: Recipe) -> Shape:
    """A teacher that is named but not trained yet is taken to be what stage 1 would train."""
    path = teacher_path(recipe)
    if path and ((path / RECORD).exists() or checkpoint_folders(path)):
        return Checkpoint.latest(path).record.run.model
    return teacher_recipe(recipe).model
