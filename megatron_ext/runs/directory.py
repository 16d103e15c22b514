"""Names everything in a run directory. docs/training.md lists it for users."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError

from ..config.loading import to_yaml
from ..config.merging import Tree, merge, read_tree
from ..config.recipe import Recipe
from ..config.section import parse_section
from .migrations import earlier_behaviour

RECORD = "checkpoint.json"  # in a checkpoint's folder


class RunDirectory:
    def __init__(self, path: Path | str) -> None:
        self.path = path = Path(path)
        self.recipe_file, self.metrics = path / "recipe.yaml", path / "metrics.jsonl"
        self.tokenizer, self.data, self.slurm = path / "tokenizer", path / "data", path / "slurm"
        self.checkpoints, self.export, self.scores = path / "checkpoints", path / "hf", path / "eval"
        self.wandb, self.profile = path / "wandb", path / "profile"
        self.saved_mark = path / ".saved"  # it has had a checkpoint
        self.stopped_mark = path / ".stopped"  # tells a batch script what srun's status cannot: that the ranks saved

    @classmethod
    def containing(cls, path: Path) -> "RunDirectory":
        """Find the run of a checkpoint, or of a link to one. A run's link to checkpoints on another disk is kept."""
        if cls(path).exists:
            return cls(path)
        return cls((path if path.parent.name == cls(path).checkpoints.name else path.resolve()).parent.parent)

    @property
    def teacher(self) -> "RunDirectory":
        return RunDirectory(self.path / "teacher")

    @property
    def exists(self) -> bool:
        return self.recipe_file.is_file()

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def draft(self, step: int) -> Path:
        """Name the folder in which a checkpoint is written, or from which it is removed."""
        return self.checkpoints / f".{self.checkpoint(step).name}.partial"

    def checkpoint_folders(self) -> list[Path]:
        """List the checkpoint folders, oldest first. A folder gets such a name only when it is complete."""
        return sorted(self.checkpoints.glob("step-" + "[0-9]" * 8))

    def stored_keys(self) -> Tree:
        """Read the run's recipe as the release that wrote it knew it."""
        return read_tree(self.recipe_file, typed=True)

    def recipe(self) -> Recipe:
        """Read the run's recipe. That needs neither its plug-ins nor the model that it started from."""
        stored = self.stored_keys()
        return parse_section(Recipe, merge(earlier_behaviour(stored, stored.get("objectives", {})), stored))

    def write_recipe(self, recipe: Recipe) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self.recipe_file, to_yaml(recipe).encode())

    def check_usable(self) -> None:
        taken = any(path.exists() for path in (self.export, self.metrics, self.tokenizer)) or self.path.is_file()
        if taken and not self.exists:
            raise InputError(f"run_dir: {self.path} is no run, but has files that one would overwrite; choose another")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the run. The kernel drops the lock when its holder dies, so a killed job does not block the next."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock", timeout=0).acquire()
        except filelock.Timeout:
            raise InputError(f"run_dir: another job is writing {self.path}; wait for it, or choose another") from None
        with held:
            yield
