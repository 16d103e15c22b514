"""Turns the sources that a user names into units of work that yield documents in a fixed order."""

import glob
import json
import os
import re
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..manifest import checksum
from ..retries import is_busy_or_cut, may_be_the_network, retrying
from .conversations import documented_functions
from .formats import ReadOptions, format_by_name, format_of, read_file, text_of

HUB_PREFIX = "hf:"
STDLIB = "python-stdlib"
SAVED_DICT, SAVED_INFO = "dataset_dict.json", "dataset_info.json"
UNIT_BYTES = 64 << 20  # small files are grouped up to this size


def stamp(path: Path) -> tuple[int, int, int]:
    """Return what every write changes, even one that keeps the file's size and sets its time back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class FileUnit:
    paths: tuple[Path, ...]
    options: ReadOptions
    is_stdlib: bool = False

    def documents(self) -> Iterator[str]:
        for path in self.paths:
            if self.is_stdlib and self.options.chat:
                records = documented_functions(path.read_bytes())
                yield from (text_of(record, self.options, str(path)) for record in records)
            else:
                yield from read_file(path, self.options)

    def signature(self) -> str:
        """Return a string that changes whenever the documents may have changed."""
        return repr([(str(path.resolve()), stamp(path)) for path in self.paths])


@dataclass(frozen=True)
class HubUnit:
    name: str
    stream: Any  # a datasets.IterableDataset
    index: int
    options: ReadOptions
    version: str  # identifies the version of the whole dataset
    files: list[str]  # lists every file of the dataset
    file: str | None = None  # its URL, if it is of a kind whose text `datasets` would change

    def documents(self) -> Iterator[str]:
        where, given = f"{self.name}, file {self.index + 1}", 0
        remote = not Path(self.name.removeprefix(HUB_PREFIX)).exists()
        try:
            for attempt in retrying(where, lambda error: remote and may_be_the_network(error)):
                with attempt:
                    for text in islice(self._download(self.file) if self.file else self._stream(where), given, None):
                        given += 1
                        yield text
        except (OSError, ValueError, TypeError) as error:  # pyarrow's errors are of these kinds too
            raise InputError(f"{where} cannot be read: {' '.join(str(error).split())}") from None

    def signature(self) -> str:
        return repr((self.name, self.index, self.version))

    def _stream(self, where: str) -> Iterator[str]:
        for number, record in enumerate(self.stream.shard(self.stream.num_shards, self.index), 1):
            yield text_of(record, self.options, f"{where}, row {number}")

    def _download(self, url: str) -> Iterator[str]:
        from fsspec.core import url_to_fs

        system, name = url_to_fs(url)
        with tempfile.TemporaryDirectory() as folder:
            system.get_file(name, str(path := Path(folder) / Path(name).name))
            if (size := path.stat().st_size) != system.size(name):  # cut at a line's end, it would pass for whole
                raise ConnectionResetError(f"only {size:,} bytes arrived")
            try:
                yield from read_file(path, self.options)
            except InputError as error:
                raise InputError(str(error).replace(str(path), url)) from None


Unit = FileUnit | HubUnit


def stored_bytes(units: Sequence[Unit]) -> int:
    from fsspec.core import url_to_fs

    urls = [url for unit in units if isinstance(unit, HubUnit) and unit.index == 0 for url in unit.files]
    local = sum(path.stat().st_size for unit in units if isinstance(unit, FileUnit) for path in unit.paths)
    return local + sum(system.size(name) for system, name in map(url_to_fs, urls))


def describe(units: Sequence[Unit]) -> str:
    """Summarize how the files will be read, so that one read in the wrong format does not go unnoticed."""
    kinds = Counter("from the hub" for unit in units if isinstance(unit, HubUnit))
    files = [(path, unit.options) for unit in units if isinstance(unit, FileUnit) for path in unit.paths]
    kinds.update(f"as {format_of(path, options)}" if path.stat().st_size else "empty" for path, options in files)
    summary = f"Files: {', '.join(f'{count:,} {kind}' for kind, count in kinds.items())}."
    if units[0].options.separator and not kinds["as text"]:
        summary += " The separator has no effect, since no local file is plain text."
    chooses = units[0].options.hub_config or units[0].options.hub_split != ReadOptions.hub_split
    if chooses and not (kinds["from the hub"] or kinds["as arrow"]):
        summary += " The config and the split have no effect, since no source is a hub dataset or a saved one."
    return summary


def find_units(
    sources: Sequence[str], options: ReadOptions, exclude: Path | None = None, revisions: dict[str, str] | None = None
) -> list[Unit]:
    """List the units, skipping the output folder `exclude`. `revisions` pins hub sources and gains new ones."""
    units: list[Unit] = []
    seen: set[Path] = set()
    for source in sources:
        if source.startswith(HUB_PREFIX):
            if sources.count(source) > 1:
                raise InputError(f"{source} is named twice, which would repeat its documents; name it once")
            units += _hub_units(source, options, {} if revisions is None else revisions)
            continue
        _check_one_kind(source, paths := local_files(source, options, exclude), options)
        for path in paths:
            if path.resolve() in seen:
                raise InputError(f"{path} is named twice, which would repeat its documents; name each file once")
            seen.add(path.resolve())
        units += [FileUnit(group, options, source == STDLIB) for group in _grouped(paths)]
    return units


def _grouped(paths: list[Path]) -> Iterator[tuple[Path, ...]]:
    group: list[Path] = []
    size = 0
    for path in paths:
        if group and size + path.stat().st_size > UNIT_BYTES:
            yield tuple(group)
            group, size = [], 0
        group.append(path)
        size += path.stat().st_size
    yield tuple(group)


def local_files(source: str, options: ReadOptions, exclude: Path | None) -> list[Path]:
    """List a source's files in the order in which they are read. If it has none, the list is empty."""
    named = Path(source).expanduser()
    if source == STDLIB:
        return _stdlib_files()
    if named.is_file():
        return [named]
    if any((named / name).is_file() for name in (SAVED_DICT, SAVED_INFO)) and (saved := _saved_to_disk(named, options)):
        return saved
    if named.exists() and not named.is_dir():
        raise InputError(f"{source} is a pipe or a device, which cannot be resumed; save it to a file first")
    pattern = f"{glob.escape(str(named))}{os.sep}**" if named.is_dir() else str(named)
    if "**" in pattern:
        for root in [str(named)] if named.is_dir() else glob.glob(pattern[: pattern.index("**")] or "."):  # noqa: PTH207
            _refuse_loops(root)
    # Unlike pathlib's, this glob leaves hidden files out.
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    for path in found:
        if not os.access(path, os.R_OK):
            raise InputError(f"{path} cannot be read: it is a broken link, or you lack permission; mend or move it")
    paths = [path for path in found if path.is_file()]
    if exclude is not None:  # the output folder may lie inside a source
        paths = [path for path in paths if not path.resolve().is_relative_to(exclude.resolve())]
    return paths


def _saved_to_disk(folder: Path, options: ReadOptions) -> list[Path]:
    """List the files of a folder from `datasets`' `save_to_disk`. Others there, such as caches, are not its rows."""
    if (folder / SAVED_DICT).exists():
        if not (folder / options.hub_split).is_dir():
            splits = ", ".join(sorted(each.name for each in folder.iterdir() if each.is_dir()))
            raise InputError(f"{folder} has no split {options.hub_split}; choose one of {splits} with --split")
        folder /= options.hub_split
    if not (state := folder / "state.json").exists():
        return []
    try:
        return [folder / each["filename"] for each in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{state} is damaged; save the dataset again") from None


def _refuse_loops(root: str) -> None:
    """Refuse links that lead to one folder twice, which a search would follow for ever."""
    seen: dict[Path, str] = {}
    for folder, inner, _ in os.walk(root, followlinks=True):
        if (first := seen.setdefault(Path(folder).resolve(), folder)) != folder:
            raise InputError(
                f"{folder} is the same folder as {first}, by a link; remove the link, or name other sources"
            )
        inner[:] = sorted(name for name in inner if not name.startswith("."))


def _check_one_kind(source: str, paths: list[Path], options: ReadOptions) -> None:
    if not paths:
        advice = "in a pattern, write [ as [[]" if "[" in source else "for a hub dataset, write hf:NAME"
        raise InputError(f"{source}: no such file, and no files found under it ({advice})")
    kinds = {format_of(path, options) == "text": path for path in paths}
    if len(kinds) > 1:
        like = f"*{kinds[False].suffix}" if kinds[False].suffix else f"{kinds[False].name[:4]}*"
        raise InputError(
            f"{source} holds both tables ({kinds[False].name}) and other files ({kinds[True].name}); choose with a "
            f"pattern such as '{kinds[False].parent}/{like}', or read all as text with --format text"
        )


def _stdlib_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    # Tests are absent from some builds, and hold files that are mis-encoded on purpose.
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    folders = [folder for folder in root.iterdir() if folder.is_dir() and folder.name not in left_out]
    paths = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    return sorted(path for path in paths if not left_out & set(path.relative_to(root).parts) and not path.is_symlink())


def _hub_units(source: str, options: ReadOptions, revisions: dict[str, str]) -> list[HubUnit]:
    import datasets
    import pyarrow

    name = source.removeprefix(HUB_PREFIX)

    def is_transient(error: BaseException) -> bool:
        return is_busy_or_cut(error) or (isinstance(error, pyarrow.ArrowInvalid) and not Path(name).exists())

    try:
        for attempt in retrying(source, is_transient):
            with attempt:
                builder = datasets.load_dataset_builder(name, options.hub_config, revision=revisions.get(source))
                stream = builder.as_streaming_dataset(options.hub_split)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{source} cannot be opened: {' '.join(str(error).split())}") from None
    config = builder.config
    files = list((config.data_files or {}).get(options.hub_split, []))  # on the hub, their URLs name the revision
    if files and (revision := re.search(r"@([0-9a-f]{40})/", files[0])):
        revisions[source] = revision[1]
    version = checksum(repr((files, stream.num_shards)).encode())
    plain = getattr(config, "field", None) is None and getattr(config, "sep", ",") in (",", "\t")
    if (
        files
        and plain
        and all(format_by_name(Path(file), options) not in ("text", "parquet", "arrow") for file in files)
    ):
        return [HubUnit(source, None, index, options, version, files, file) for index, file in enumerate(files)]
    return [HubUnit(source, stream, index, options, version, files) for index in range(stream.num_shards)]
