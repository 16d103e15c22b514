"""What users name as a source -> units of work that yield documents, in a fixed order."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import InputError
from .formats import ReadOptions, format_of, read_file, text_of

HUB_PREFIX = "hf:"
STDLIB = "python-stdlib"
UNIT_BYTES = 64 << 20  # small files are grouped up to this size


@dataclass(frozen=True)
class FileUnit:
    paths: tuple[Path, ...]
    options: ReadOptions

    def documents(self) -> Iterator[str]:
        for path in self.paths:
            yield from read_file(path, self.options)

    def signature(self) -> str:
        """Changes when the documents may have."""
        return repr([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in self.paths])


@dataclass(frozen=True)
class HubUnit:
    name: str
    stream: Any  # a datasets.IterableDataset
    index: int
    options: ReadOptions

    def documents(self) -> Iterator[str]:
        for number, record in enumerate(self.stream.shard(self.stream.num_shards, self.index), 1):
            yield text_of(record, self.options.column, f"{self.name}, file {self.index + 1}, row {number}")

    def signature(self) -> str:
        return repr((self.name, self.index, self.stream.num_shards))


Unit = FileUnit | HubUnit


def find_units(sources: Sequence[str], options: ReadOptions, exclude: Path | None = None) -> list[Unit]:
    """`exclude` is the output folder, which may lie inside a source."""
    units: list[Unit] = []
    seen: set[Path] = set()
    for source in sources:
        if source.startswith(HUB_PREFIX):
            units += _hub_units(source, options)
            continue
        paths = _stdlib_files() if source == STDLIB else _local_files(source, options, exclude)
        for path in paths:
            if path.resolve() in seen:
                raise InputError(f"{path} is named twice, which would repeat its documents; name each file once")
            seen.add(path.resolve())
        units += _grouped(paths, options)
    return units


def _grouped(paths: list[Path], options: ReadOptions) -> Iterator[FileUnit]:
    group: list[Path] = []
    size = 0
    for path in paths:
        if group and size + path.stat().st_size > UNIT_BYTES:
            yield FileUnit(tuple(group), options)
            group, size = [], 0
        group.append(path)
        size += path.stat().st_size
    yield FileUnit(tuple(group), options)


def _local_files(source: str, options: ReadOptions, exclude: Path | None) -> list[Path]:
    named = Path(source).expanduser()
    if named.is_file():
        return [named]
    if named.exists() and not named.is_dir():
        raise InputError(f"{source} is a pipe or a device, which cannot be resumed; save it to a file first")
    pattern = f"{glob.escape(str(named))}{os.sep}**" if named.is_dir() else str(named)
    # Unlike pathlib's, this glob leaves hidden files out.
    paths = sorted(path for name in glob.glob(pattern, recursive=True) if (path := Path(name)).is_file())  # noqa: PTH207
    if exclude is not None:
        paths = [path for path in paths if not path.resolve().is_relative_to(exclude.resolve())]
    if not paths:
        raise InputError(f"{source}: no such file, and no files found under it (for a hub dataset, write hf:NAME)")
    kinds = {format_of(path, options) == "text": path for path in paths}
    if named.is_dir() and len(kinds) > 1:
        raise InputError(
            f"{source} holds both tables ({kinds[False].name}) and other files ({kinds[True].name}); choose with a "
            f"pattern such as '{named}/**/*{kinds[False].suffix}', or read them all as text with --format text"
        )
    return paths


def _stdlib_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    # Tests are absent from some builds, and hold files that are mis-encoded on purpose.
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    folders = [folder for folder in root.iterdir() if folder.is_dir() and folder.name not in left_out]
    paths = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    return sorted(path for path in paths if not left_out & set(path.relative_to(root).parts) and not path.is_symlink())


def _hub_units(source: str, options: ReadOptions) -> list[HubUnit]:
    import datasets

    name = source.removeprefix(HUB_PREFIX)
    try:
        stream = datasets.load_dataset(name, options.hub_config, split=options.hub_split, streaming=True)
    except (OSError, ValueError) as error:
        raise InputError(f"{source} cannot be opened: {' '.join(str(error).split())}") from None
    return [HubUnit(source, stream, index, options) for index in range(stream.num_shards)]
