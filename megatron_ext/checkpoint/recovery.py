"""Finds the checkpoint that a run can go on from."""

import sys
import time
from pathlib import Path

from data_pipeline.errors import InputError

from .saving import remove_drafts
from .store import SAVED, Checkpoint, DamagedError, checkpoint_folders


def newest_whole(run_dir: Path, contents: bool) -> tuple[Checkpoint | None, dict[Path, DamagedError]]:
    """Also the damaged ones after it. None only for a run that never had a checkpoint. This changes nothing."""
    damaged: dict[Path, DamagedError] = {}
    for folder in reversed(checkpoint_folders(run_dir)):
        try:
            checkpoint = Checkpoint.open(folder)
            if contents:
                checkpoint.verify()
            return checkpoint, damaged
        except DamagedError as error:
            damaged[folder] = error
    if damaged or any((run_dir / name).exists() for name in (SAVED, "hf")):
        cause = "; ".join(map(str, damaged.values())) or "its checkpoints are gone"
        raise InputError(
            f"run_dir: {run_dir} has no usable checkpoint ({cause}); restore one, or start over in a new run_dir"
        )
    return None, damaged


def recover(run_dir: Path) -> Checkpoint | None:
    """For the holder of the run's lock. Damaged checkpoints are set aside, since their steps will be saved again."""
    remove_drafts(run_dir)
    checkpoint, damaged = newest_whole(run_dir, contents=True)
    for folder, error in damaged.items():
        assert checkpoint is not None
        aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
        print(
            f"WARNING: {error}. It is now {aside.name}; falling back to step {checkpoint.record.step}.", file=sys.stderr
        )
    return checkpoint
