"""Names everything in a run directory. docs/training.md lists it for users."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.locks import locked

from ..config.loading import dump
from ..config.merging import Tree, merge
from ..config.recipe import CHECKPOINTS, Recipe, resolved
from ..config.section import parse_section
from ..config.yaml_files import read_tree
from .migrations import earlier_behaviour
from .moving import relocated

RECORD = "checkpoint.json"  # in a checkpoint's folder
STEP = "step-" + "[0-9]" * 8
# Every release writes all of these, and a recipe that someone typed hardly ever has them all.
SECTIONS = ("run_dir", "seed", "model", "data", "train", "optimizer", "parallel", "checkpoint", "plugins", "teacher")


class RunDirectory:
    def __init__(self, path: Path | str) -> None:
        self.path = path = Path(path)
        self.recipe_file, self.metrics = path / "recipe.yaml", path / "metrics.jsonl"
        self.tokenizer, self.data, self.slurm = path / "tokenizer", path / "data", path / "slurm"
        self.checkpoints, self.export, self.scores = path / CHECKPOINTS, path / "hf", path / "eval"
        self.wandb, self.profile = path / "wandb", path / "profile"
        self.events, self.hangs, self.study_runs = path / "events.jsonl", path / "hangs", path / ".study.json"
        self.lock, self.heartbeat = path / ".lock", path / ".heartbeat"
        self.blame = path / ".blame"  # tells a batch script the node of an attempt's first error
        self.waiting_mark = path / ".waiting"  # a rank is waiting for data
        self.saved_mark = path / ".saved"  # it has had a checkpoint
        self.stopped_mark = path / ".stopped"  # tells a batch script what srun's status cannot: that the ranks saved

    @classmethod
    def containing(cls, path: Path) -> "RunDirectory":
        """Find the run of a checkpoint, or of a link to one. A run's link to checkpoints on another disk is kept."""
        return cls(path if cls(path).exists else resolved(path).parent.parent)

    @property
    def teacher(self) -> "RunDirectory":
        return RunDirectory(self.path / "teacher")

    @property
    def exists(self) -> bool:
        """Say whether the folder holds a recipe that we wrote."""
        text = b"\n" + self.recipe_file.read_bytes() if self.recipe_file.is_file() else b""
        return all(f"\n{section}:".encode() in text for section in SECTIONS)

    @property
    def has_begun(self) -> bool:
        return self.exists and (self.metrics.exists() or bool(self.checkpoint_folders()))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def draft(self, step: int) -> Path:
        """Name the folder in which a checkpoint is written, or from which it is removed."""
        return self.checkpoints / f".{self.checkpoint(step).name}.partial"

    def checkpoint_folders(self) -> list[Path]:
        """List the checkpoint folders, oldest first. A folder gets such a name only when it is complete."""
        return sorted(self.checkpoints.glob(STEP))

    def stored_keys(self) -> Tree:
        """Read the run's recipe as the release that wrote it knew it, with its paths following the run if it moved."""
        stored = read_tree(self.recipe_file, typed=True)
        return relocated(stored, resolved(self.path)) if self.has_begun else stored

    def recipe(self) -> Recipe:
        """Read the run's recipe. That needs neither its plug-ins nor the model that it started from."""
        stored = self.stored_keys()
        return parse_section(Recipe, merge(earlier_behaviour(stored, stored.get("objectives", {})), stored))

    def write_recipe(self, recipe: Recipe) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.recipe_file, dump(recipe.model_dump(mode="json")).encode())

    def check_usable(self) -> None:
        """Refuse a folder in which a run would overwrite files that are not a run's."""
        if self.has_begun or (self.exists and self.recipe_file.read_text() == dump(self.stored_keys())):
            return
        ours = self.recipe_file, self.export, self.metrics, self.tokenizer
        if taken := [self.path] if self.path.is_file() else [path for path in ours if os.path.lexists(path)]:
            raise InputError(f"run_dir: {self.path} is no run, and one would overwrite {taken[0]}; choose another")

    def members(self) -> list["RunDirectory"]:
        """List the runs of the study in this folder, without its teachers. Some may not have begun."""
        planned = json.loads(self.study_runs.read_bytes()) if self.study_runs.exists() else []
        found = [path.name for path in self.path.glob("*") if RunDirectory(path).exists and path != self.teacher.path]
        return [] if self.exists else [RunDirectory(self.path / name) for name in sorted({*planned, *found})]

    def write_members(self, folders: Iterable[str]) -> None:
        names = [Path(folder).name for folder in folders if Path(folder).parent == self.path]
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.study_runs, json.dumps(names).encode())

    def set_aside_scores_after(self, step: int) -> None:
        """Move away what was measured on later weights than a resumed run has, since those steps are taken again."""
        later = [each for each in self.scores.glob(STEP) if each.name > self.checkpoint(step).name]
        aside = self.scores / f"rolled-back-{time.time_ns()}"
        for folder in later:
            aside.mkdir(exist_ok=True)
            folder.rename(aside / folder.name)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the run. The kernel drops the lock when its holder dies, so a killed job does not block the next."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.lock, f"run_dir: another job is writing {self.path}; wait for it, or choose another"):
            self._claim_linked_checkpoints()
            yield

    def _claim_linked_checkpoints(self) -> None:
        """Refuse checkpoints that another run links to as well, as the copy of a run does: each would prune both."""
        if self.checkpoints.is_symlink():
            mark, ours = self.checkpoints / ".run", resolved(self.path)
            other = RunDirectory(mark.read_text() if mark.exists() else ours)
            if other.path != ours and other.checkpoints.exists() and other.checkpoints.samefile(self.checkpoints):
                raise InputError(
                    f"run_dir: {self.checkpoints} leads to those of {other.path}; give it a copy of its own"
                )
            mark.write_text(str(ours))


def read_recipe_file(path: Path) -> Tree:
    """Read a recipe's keys. A run's own recipe means the run that it lies in, wherever that was written."""
    run, tree = RunDirectory(path.parent), read_tree(path)
    return relocated(tree, resolved(run.path)) if path.name == run.recipe_file.name and run.has_begun else tree
