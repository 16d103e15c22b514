"""Makes the datasets that a recipe describes."""

from dataclasses import dataclass
from pathlib import Path

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.hugging_face import TOKENIZER_FILES
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.storage import is_remote
from data_pipeline.locks import locked
from data_pipeline.manifest import MANIFEST, checksum
from data_pipeline.prepare.origin import Origin
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units, stored_bytes
from data_pipeline.prepare.tokenizer_training import train_tokenizer
from data_pipeline.sentencepiece_models import MODEL_FILE
from data_pipeline.testbeds import Testbed, testbed_of
from data_pipeline.tokenizer import load_tokenizer

from ..config.recipe import DEFAULT_VOCABULARY, Prepare, Recipe
from ..monitoring.progress import say
from ..runs.directory import RunDirectory

ROWS, SETTINGS = "rows", "prepare.json"  # in a run's own data folder


@dataclass(frozen=True)
class PendingText:
    out: Path
    settings: Prepare
    home: Path | None = None  # a run's own data folder, which also holds the settings and any new tokenizer

    def check(self) -> None:
        """Refuse sources or a tokenizer that cannot be reached. This writes nothing."""
        next(find_units(self.settings.sources, self.settings.options, self.out)[0].documents(), None)
        if self.settings.tokenizer:
            load_tokenizer(self.settings.tokenizer)

    def source_bytes(self) -> int:
        return stored_bytes(find_units(self.settings.sources, self.settings.options, self.out))

    def make(self, rank: int | None = None, ranks: int = 1) -> None:
        """Tokenize only `rank`'s share or, without a rank, do all the work that is left."""
        settings = self.settings
        tokenizer = self._set_up(self.home) if self.home else str(settings.tokenizer)
        say(f"Packing {', '.join(settings.sources)} into rows of {settings.seq_len:,} tokens")
        preparation = Preparation(
            settings.sources,
            tokenizer,
            settings.seq_len,
            self.out,
            settings.val_fraction,
            self.settings.options,
            patient=True,
            dedup=settings.dedup,
        )
        if rank is None:
            preparation.run()
        else:
            preparation.tokenize(rank, ranks)

    def _set_up(self, home: Path) -> str:
        settings, record, trained = self.settings, home / SETTINGS, home / "tokenizer"
        home.parent.mkdir(parents=True, exist_ok=True)
        with locked(home.with_name(".data.lock")):  # the jobs of an array start together
            if _settings_in(home) is None and any(path.exists() for path in (record, trained, self.out)):
                raise InputError(f"data.prepare: {home} is in its way; set data.path, or choose another run_dir")
            home.mkdir(exist_ok=True)
            write_file(record, settings.model_dump_json().encode())
            if settings.tokenizer:
                return settings.tokenizer
            units, mark = find_units(settings.sources, settings.options, home), home / ".tokenizer-from"
            inputs = checksum(repr((settings, [unit.signature() for unit in units])).encode())
            if not (trained.exists() and mark.exists() and mark.read_text() == inputs):
                for name in (*TOKENIZER_FILES, MODEL_FILE):
                    (trained / name).unlink(missing_ok=True)
                say(f"Training a tokenizer of {settings.vocab_size:,} tokens on {', '.join(settings.sources)}")
                train_tokenizer(units, settings.vocab_size, trained)
                mark.write_text(inputs)
        return str(trained)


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
        return settings.model_copy(update={"tokenizer": settings.tokenizer or _inherited_tokenizer(recipe)})

    pending: list[Pending | None] = [
        _pending_text(f"data.mixture.{name}.prepare", source.path, settled(source.prepare), None)
        for name, source in recipe.data.mixture.items()
        if source.prepare
    ]
    data, home = with_data_path(recipe).data, RunDirectory(recipe.run_dir).data
    if data.path and data.prepare:
        own = Path(data.path) == home / ROWS
        pending.append(_pending_text("data.prepare", data.path, settled(data.prepare), home if own else None))
    elif data.path and data.testbed:
        if not (is_remote(data.path) or Path(data.path, MANIFEST).exists()):
            pending.append(PendingTestbed(Path(data.path), data.testbed))
        elif not (made := testbed_of(Dataset.open(data.path, data.cache))) or made.files() != data.testbed.files():
            raise InputError(
                f"data.testbed: {data.path} was made with other settings; undo the change, or use a new run_dir"
            )
    return [each for each in pending if each]


def _inherited_tokenizer(recipe: Recipe) -> str | None:
    """Return the tokenizer of the model that the run starts from. A branch that has begun has its own copy."""
    if recipe.model.init_from:
        from ..checkpoint.pretrained import origin_of  # only now, since it loads torch

        return origin_of(recipe)
    if not recipe.branch_from:
        return None
    own = RunDirectory(recipe.run_dir).tokenizer
    return str(own) if own.exists() else recipe.branch_from


def _pending_text(key: str, path: str, settings: Prepare, home: Path | None) -> PendingText | None:
    if is_remote(path):
        return None
    if not Path(path, MANIFEST).exists():
        if not (settings.tokenizer or (home and not settings.chat)):
            raise InputError(
                f"{key}.tokenizer: it is missing; name one for the dataset at {path}, or leave out data.path"
            )
        return PendingText(Path(path), settings, home)
    if change := _change(Path(path), settings):
        instead = "a new run_dir" if home else "another path"
        as_packed = f"data.path={path}" if key == "data.prepare" else f"{key}=null"
        raise InputError(
            f"{key}: {path} was made with other settings or text ({change}); undo that, or use {instead}, "
            f"or set {as_packed} to go on with it as it is"
        )
    return None


def _change(path: Path, settings: Prepare) -> str | None:
    """Say how the dataset that `settings` describe differs from the one at `path`."""
    dataset = Dataset.open(str(path))
    manifest, stored = dataset.manifest, _settings_in(path.parent) if path.name == ROWS else None
    if manifest.seq_len != settings.seq_len:
        return f"seq_len: {manifest.seq_len} -> {settings.seq_len}"
    if settings.tokenizer is None:
        if manifest.tokenizer.vocab_size != settings.vocab_size or (stored and stored.tokenizer):
            return f"tokenizer: {manifest.tokenizer.name} -> a new one of {settings.vocab_size:,} tokens"
    # A hub's is not fetched again: a compute node may not reach it.
    elif (settings.tokenizer != manifest.tokenizer.name or Path(settings.tokenizer).expanduser().exists()) and (
        load_tokenizer(settings.tokenizer).fingerprint != dataset.tokenizer().fingerprint
    ):
        return f"tokenizer: {settings.tokenizer} gives other ids"
    origin = Origin.read(path)
    if settings.dedup != bool(origin and origin.dedup):
        return f"dedup: {not settings.dedup} -> {settings.dedup}"
    if origin:
        return origin.change(path, settings.sources, settings.options, settings.val_fraction)
    # Before 0.4 a dataset did not record its text, and only a run's own recorded its settings.
    before, now = (each.model_dump(exclude={"tokenizer", "vocab_size"}) for each in (stored or settings, settings))
    return next((f"{key}: {before[key]!r} -> {now[key]!r}" for key in now if before[key] != now[key]), None)


def _settings_in(home: Path) -> Prepare | None:
    try:
        return Prepare.model_validate_json((home / SETTINGS).read_bytes())
    except (OSError, ValueError):
        return None


def with_data_path(recipe: Recipe) -> Recipe:
    """Point a recipe that has `data.prepare` or `data.testbed`, and no dataset, at the one in its run directory."""
    if recipe.data.path or recipe.data.mixture:
        return recipe
    return recipe.changed(data={"path": str(RunDirectory(recipe.run_dir).data / ROWS)})


def with_prepared_data(recipe: Recipe) -> Recipe:
    for dataset in pending_data(recipe):
        dataset.make()
    return with_data_path(recipe)


def data_sizes(recipe: Recipe) -> tuple[int, int, int | None]:
    """Return the vocabulary size, the row length and, if all the datasets are made, their rows."""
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
