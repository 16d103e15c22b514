"""Makes the datasets that a recipe describes."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import filelock

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.storage import is_remote
from data_pipeline.manifest import MANIFEST
from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units, stored_bytes
from data_pipeline.prepare.tokenizer_training import train_tokenizer
from data_pipeline.testbeds import Testbed, testbed_of
from data_pipeline.tokenizer import load_tokenizer

from ..config.recipe import Prepare, Recipe
from ..monitoring.progress import say
from ..runs.directory import RunDirectory


@dataclass(frozen=True)
class PendingText:
    out: Path
    settings: Prepare
    home: Path | None = None  # a run's own data folder, which also holds the settings and any new tokenizer

    @property
    def options(self) -> ReadOptions:
        settings = self.settings
        return ReadOptions(settings.text_column, settings.separator, None, settings.config, settings.split)

    def check(self) -> None:
        """Refuse sources or a tokenizer that cannot be reached. This writes nothing."""
        next(find_units(self.settings.sources, self.options, self.out)[0].documents(), None)
        if self.settings.tokenizer:
            load_tokenizer(self.settings.tokenizer)

    def source_bytes(self) -> int:
        return stored_bytes(find_units(self.settings.sources, self.options, self.out))

    def make(self, rank: int | None = None, ranks: int = 1) -> None:
        """Tokenize only `rank`'s share or, without a rank, do all the work that is left."""
        settings = self.settings
        tokenizer = self._set_up(self.home) if self.home else str(settings.tokenizer)
        say(f"Packing {', '.join(settings.sources)} into rows of {settings.seq_len:,} tokens")
        preparation = Preparation(
            settings.sources, tokenizer, settings.seq_len, self.out, settings.val_fraction, self.options, patient=True
        )
        if rank is None:
            preparation.run()
        else:
            preparation.tokenize(rank, ranks)

    def _set_up(self, home: Path) -> str:
        settings, record = self.settings, home / "prepare.json"
        home.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home.with_name(".data.lock")):  # the jobs of an array start together
            if record.exists():
                if Prepare(**json.loads(record.read_bytes())) != settings:
                    shutil.rmtree(home)
            elif home.exists() and any(home.glob("[!.]*")):
                raise InputError(f"data.prepare: {home} is in its way; set data.path, or choose another run_dir")
            home.mkdir(exist_ok=True)
            write_file(record, settings.model_dump_json().encode())
            if settings.tokenizer is None and not (home / "tokenizer").exists():
                say(f"Training a tokenizer of {settings.vocab_size:,} tokens on {', '.join(settings.sources)}")
                train_tokenizer(find_units(settings.sources, self.options), settings.vocab_size, home / "tokenizer")
        return settings.tokenizer or str(home / "tokenizer")


@dataclass(frozen=True)
class PendingTestbed:
    out: Path
    testbed: Testbed

    def check(self) -> None:
        next(self.testbed.examples(held_out=True))

    def source_bytes(self) -> int:
        return self.testbed.train_size * self.testbed.seq_len

    def make(self, rank: int | None = None, ranks: int = 1) -> None:
        """Generate the problems. The work cannot be split, so a call with a rank leaves it to the merge."""
        if rank is None:
            say(f"Generating {self.testbed.train_size:,} problems, and {self.testbed.test_size:,} held out")
            self.testbed.write(self.out)


Pending = PendingText | PendingTestbed


def pending_data(recipe: Recipe) -> list[Pending]:
    """Return the recipe's datasets that are not made yet."""

    def settled(settings: Prepare) -> Prepare:
        return settings.model_copy(update={"tokenizer": settings.tokenizer or recipe.model.init_from})

    pending: list[Pending] = []
    for name, source in recipe.data.mixture.items():
        if source.prepare and not is_remote(source.path):
            if (Path(source.path) / MANIFEST).exists():
                _check_made_as_asked(name, source.path, settled(source.prepare))
            else:
                pending.append(PendingText(Path(source.path), settled(source.prepare)))
    home = RunDirectory(recipe.run_dir).data
    rows, mismatch = home / "rows", f"{home} was made with other settings; undo the change, or use a new run_dir"
    if isinstance(settings := _own_settings(recipe), Testbed):
        if not (rows / MANIFEST).exists():
            pending.append(PendingTestbed(rows, settings))
        elif (made := testbed_of(Dataset.open(str(rows)))) is None or made.files() != settings.files():
            raise InputError(f"data.testbed: {mismatch}")
    elif settings is not None:
        if not (rows / MANIFEST).exists():
            pending.append(PendingText(rows, settled(settings), home))
        elif Prepare(**json.loads((home / "prepare.json").read_bytes())) != settled(settings):
            raise InputError(f"data.prepare: {mismatch}")
    return pending


def with_data_path(recipe: Recipe) -> Recipe:
    """Point a recipe that has `data.prepare` or `data.testbed`, and no dataset, at the one in its run directory."""
    if _own_settings(recipe) is None:
        return recipe
    return recipe.changed(data={"path": str(RunDirectory(recipe.run_dir).data / "rows")})


def with_prepared_data(recipe: Recipe) -> Recipe:
    for dataset in pending_data(recipe):
        dataset.make()
    return with_data_path(recipe)


def _own_settings(recipe: Recipe) -> Prepare | Testbed | None:
    return None if recipe.data.path or recipe.data.mixture else recipe.data.prepare or recipe.data.testbed


def _check_made_as_asked(name: str, path: str, settings: Prepare) -> None:
    manifest = Dataset.open(path).manifest
    if (manifest.seq_len, manifest.tokenizer.name) != (settings.seq_len, settings.tokenizer):
        raise InputError(
            f"data.mixture.{name}.prepare: {path} has rows of {manifest.seq_len} from {manifest.tokenizer.name}, "
            f"not of {settings.seq_len} from {settings.tokenizer}; choose another path, or set this key to null"
        )
