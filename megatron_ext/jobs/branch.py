"""Implements `branch_from`: a new run starts as a copy of another run's checkpoint, then resumes like any other."""

import os
import re
import shutil
from pathlib import Path

from data_pipeline.atomic import sync
from data_pipeline.errors import InputError, about
from data_pipeline.load.order import Ranges, batch_at

from ..checkpoint.saving import publish
from ..checkpoint.store import Checkpoint
from ..runs.history import drop_steps_after
from ..runs.identity import differences
from ..training.run import Run

MAY_CHANGE = re.compile(
    r"branch_from|plugins\..*|optimizer\.(?!name).*|train\.(clip|z_loss|precision|spike_factor|skip_batches)"
    r"|objectives\.\w+\.(weight|schedule|backbone_weight|backbone_warmup)"
)


def parent_of(run: Run) -> Checkpoint:
    assert run.recipe.branch_from is not None
    with about("branch_from"):
        parent = Checkpoint.latest(Path(run.recipe.branch_from))
    step = parent.record.step
    changes = differences(parent.record.run.experiment, run.experiment())
    if refused := [text for key, text in changes.items() if not MAY_CHANGE.fullmatch(key)]:
        reasons = "; ".join(refused)
        raise InputError(f"{reasons}; a branch keeps the model, the objectives and the data of {parent.folder}")
    theirs = parent.record.run.experiment.get("train.skip_batches", [])
    if _up_to(theirs, batch := batch_at(step, theirs)) != _up_to(run.recipe.train.skip_batches, batch):
        raise InputError(
            f"train.skip_batches: {parent.folder} has read up to batch {batch} and skipped {_up_to(theirs, batch)}; "
            "keep those, and add only later ones"
        )
    if run.last_step <= step:
        raise InputError(f"train.steps: a branch goes on counting from step {step}; raise it above that")
    return parent


def start_branch(run: Run, parent: Checkpoint, teacher: Checkpoint | None) -> None:
    """Hard-link or copy the parent's checkpoint into the new run, so that the parent's clean-up cannot remove it."""
    parent.verify()
    draft = run.directory.draft(parent.record.step)
    draft.mkdir(parents=True)
    for name in parent.record.files:
        try:
            os.link(parent.folder / name, draft / name)
        except OSError:  # another file system, or another user's file
            sync(Path(shutil.copyfile(parent.folder / name, draft / name)))
    run.directory.write_recipe(run.recipe)
    if parent.run.metrics.exists():
        drop_steps_after(Path(shutil.copyfile(parent.run.metrics, run.directory.metrics)), parent.record.step)
    publish(
        run.directory,
        parent.record.model_copy(update={"run": run.description(teacher, (parent.record.step, parent.id))}),
    )


def _up_to(ranges: Ranges, batch: int) -> list[list[int]]:
    return [[first, last] for first, last in ranges if first <= batch]
