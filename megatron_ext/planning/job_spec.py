"""A recipe's sizes: parameters, steps, FLOPs and checkpoints."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from data_pipeline.errors import InputError

from ..checkpoint.pretrained import Pretrained, origin_of
from ..checkpoint.store import Checkpoint
from ..config.checks import check_row_length
from ..config.layout import PipelineLayout
from ..config.model import LlamaConfig, TransformerConfig
from ..config.recipe import Recipe
from ..config.teacher import teacher_shape
from ..engine.spec import ModelSpec
from ..engine.stage import Stage
from ..jobs.datasets import data_sizes
from ..jobs.teacher import needs_teacher, teacher_path, teacher_recipe
from ..kernels.vocabulary import CPU_CHUNK, GPU_CHUNK
from ..parallel.stages import FlopCounts, LayerSplit
from ..parallel.tensor import TensorGroup
from ..runs.directory import RECORD, RunDirectory
from ..training.run import count_steps, model_spec
from .timeline import Floats, attention_shares


@dataclass(frozen=True)
class JobSpec:
    recipe: Recipe
    spec: ModelSpec
    dataset_rows: int | None  # if the data is made
    teacher: LlamaConfig | None = None

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        teacher: Recipe | None = None,
        vocab_size: int | None = None,
        seq_len: int | None = None,
        rows: int | None = None,
    ) -> "JobSpec":
        """Work out a recipe's sizes. `teacher` is the recipe of a teacher that another job is yet to train."""
        if not (vocab_size and seq_len):
            found_vocabulary, found_length, rows = data_sizes(recipe)
            vocab_size, seq_len = vocab_size or found_vocabulary, seq_len or found_length
        if origin := origin_of(recipe):
            vocab_size = Pretrained.locate(origin).config().vocab_size
        check_row_length(recipe, seq_len)
        shape = (teacher.model if teacher else _teacher_shape(recipe)) if needs_teacher(recipe) else None
        model, sized = recipe.model.sized(vocab_size), shape.sized(vocab_size) if shape else None
        return cls(recipe, model_spec(recipe, model, seq_len, sized), rows, sized)

    def teacher_phase(self) -> "JobSpec":
        recipe = teacher_recipe(self.recipe)
        if self.recipe.teacher.data:
            return JobSpec.of(recipe, None, self.model.vocab_size, self.seq_len)
        spec = model_spec(recipe, recipe.model.sized(self.model.vocab_size), self.seq_len, None)
        return JobSpec(recipe, spec, self.dataset_rows)

    def phases(self) -> dict[str, "JobSpec"]:
        """Return what the job trains, in order, by title."""
        if self.teacher and not teacher_path(self.recipe):
            return {"The teacher": self.teacher_phase(), "The student": self}
        return {"The model": self}

    @property
    def model(self) -> LlamaConfig:
        return self.spec.model

    @property
    def seq_len(self) -> int:
        return self.spec.seq_len

    @property
    def steps(self) -> int | None:
        """Return the number of steps, or None for epochs over data that is not made yet."""
        unique_tokens = self.recipe.data.unique_tokens
        rows = unique_tokens // self.seq_len if unique_tokens else self.dataset_rows
        if self.recipe.train.epochs and rows is None:
            return None
        return count_steps(self.recipe.train, self.seq_len, rows or 0)

    @property
    def tokens(self) -> int | None:
        """Return the tokens that this job trains on."""
        return self.steps and max(0, self.steps - self.first_step) * self.recipe.train.global_batch * self.seq_len

    @cached_property
    def first_step(self) -> int:
        """Return the step after which a branch begins, or 0 while its parent has no checkpoint."""
        with suppress(InputError):
            return Checkpoint.latest(Path(self.recipe.branch_from)).record.step if self.recipe.branch_from else 0
        return 0

    @property
    def cost(self) -> FlopCounts:
        return self.spec.cost

    @cached_property
    def parameters(self) -> dict[str, int]:
        whole = self.build(PipelineLayout(), self.cost.split(PipelineLayout()), TensorGroup())
        units = [unit for unit in whole.units() if unit.stream not in self.spec.given]
        sizes = [(unit.owner, each.numel()) for unit in units for each in unit.module.parameters()]
        heads, total = sum(size for owner, size in sizes if owner), sum(size for _, size in sizes)
        return {"backbone": total - heads, "objectives": heads, "total": total}

    @property
    def checkpoint_bytes(self) -> int:
        """Return the size of the fp32 weights and Adam's two moments. With Muon, it is up to a third less."""
        return 12 * self.parameters["total"] - 8 * self.parameters["backbone"] * self.recipe.model.frozen

    @property
    def checkpoints_kept(self) -> int:
        """Return the most checkpoints on disk at once, including the one that is being written."""
        settings, steps = self.recipe.checkpoint, self.steps or 0
        kept = settings.keep + 1 + (steps // settings.keep_every if settings.keep_every else 0)
        return min(kept, 2 + (steps // settings.every if settings.every else 0)) if steps else kept

    def build(self, pipeline: PipelineLayout, split: LayerSplit, group: TensorGroup) -> Stage:
        """Build one rank's part of the model on the meta device, with the kernels of a GPU and nothing compiled."""
        chunk = self.recipe.speed.chunk_tokens or (CPU_CHUNK if self.recipe.parallel.device == "cpu" else GPU_CHUNK)
        changes = {"compile": False, "attention": "varlen", "losses": "triton", "optimizer": "torch"}
        speed = self.recipe.speed.model_copy(update=changes | {"chunk_tokens": chunk})
        with torch.device("meta"):
            return Stage(self.spec, speed, pipeline, split, group, self.recipe.parallel.sequence).to("meta")

    def changed(self, **sections: dict[str, Any]) -> "JobSpec":
        """Return the same job with other keys for its layout or its speed."""
        return replace(self, recipe=self.recipe.changed(**sections))

    def attention_shares(self, whole_rows: bool = False) -> Floats:
        train, replicas = self.recipe.train, self.recipe.parallel.replicas
        dealt = replicas > 1 and not self.spec.stored_dim
        return attention_shares(train.global_batch, self.seq_len, replicas, train.micro_batch, whole_rows, dealt)

    def tokens_per_second_per_gpu(self, step_seconds: float) -> float:
        return self.recipe.train.global_batch * self.seq_len / self.recipe.parallel.ranks / step_seconds

    @property
    def micro_batches(self) -> int:
        """Return how many micro-batches each replica takes in a step."""
        return self.recipe.train.global_batch // (self.recipe.parallel.replicas * self.recipe.train.micro_batch)


def _teacher_shape(recipe: Recipe) -> TransformerConfig:
    """Return the teacher's shape. One that is named but not trained yet gets the shape of the teacher phase."""
    path = teacher_path(recipe)
    if path and ((path / RECORD).exists() or RunDirectory(path).checkpoint_folders()):
        return Checkpoint.latest(path).record.run.model
    return teacher_shape(recipe)
