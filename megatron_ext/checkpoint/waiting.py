"""Tracks the checkpoints that a recipe chose for evaluation. They are not pruned until they are evaluated."""

from pathlib import Path

from data_pipeline.manifest import checksum

from ..config.recipe import Evaluation
from ..runs.directory import RunDirectory
from .store import Checkpoint, whole_checkpoints

SCORE = "score.json"


def waits(checkpoint: Checkpoint, settings: Evaluation) -> bool:
    chosen = checkpoint.finished or (settings.every and checkpoint.record.step % settings.every == 0)
    return bool(settings.tasks and chosen) and not _receipt(checkpoint, settings).exists()


def waiting(run: RunDirectory, settings: Evaluation) -> list[Checkpoint]:
    return [each for each in whole_checkpoints(run) if waits(each, settings)] if settings.tasks else []


def mark_evaluated(checkpoint: Checkpoint, settings: Evaluation) -> None:
    _receipt(checkpoint, settings).touch()


def _receipt(checkpoint: Checkpoint, settings: Evaluation) -> Path:
    asked = checksum((checkpoint.id + settings.model_dump_json(exclude={"every", "device", "batch_size"})).encode())
    return checkpoint.run.scores / checkpoint.folder.name / f".done-{asked}"
