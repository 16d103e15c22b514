"""Finds the checkpoint that a run can resume from."""

import shutil
import sys
import time
from pathlib import Path

from data_pipeline.errors import InputError

from ..runs.directory import RunDirectory
from .store import Checkpoint, DamagedError


def newest_whole(run: RunDirectory, contents: bool) -> tuple[Checkpoint | None, dict[Path, DamagedError]]:
    """Return the newest intact checkpoint (None if the run never had one) and any newer damaged ones. Read-only."""
    damaged: dict[Path, DamagedError] = {}
    for folder in reversed(run.checkpoint_folders()):
        try:
            checkpoint = Checkpoint.open(folder)
            if contents:
                checkpoint.verify()
            return checkpoint, damaged
        except DamagedError as error:
            damaged[folder] = error
    if damaged or run.saved_mark.exists() or run.export.exists():
        cause = "; ".join(map(str, damaged.values())) or "its checkpoints are gone"
        raise InputError(
            f"run_dir: {run.path} has no usable checkpoint ({cause}); restore one, or start over in a new run_dir"
        )
    return None, damaged


def recover(run: RunDirectory) -> Checkpoint | None:
    """Return the checkpoint to resume from, and set damaged ones aside to be saved again. Hold the run's lock."""
    for draft in run.checkpoints.glob(".step-*.partial"):
        shutil.rmtree(draft)
    checkpoint, damaged = newest_whole(run, contents=True)
    for folder, error in damaged.items():
        assert checkpoint is not None
        aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
        step = checkpoint.record.step
        print(f"WARNING: {error}. It is now {aside.name}; falling back to step {step}.", file=sys.stderr)
    return checkpoint
