"""Records what a dataset was made from, so that a recipe which describes other text is not given this one."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ..atomic import write_file
from ..manifest import damaged, file_checksum
from .formats import ReadOptions
from .sources import HUB_PREFIX, local_files, stamp

ORIGIN = "origin.json"


class SourceFile(BaseModel):
    path: str
    xxh64: str
    stamp: tuple[int, int, int]  # while this holds, the file need not be read again

    @classmethod
    def of(cls, path: Path) -> "SourceFile":
        return cls(path=str(path.absolute()), stamp=stamp(path), xxh64=file_checksum(path))


class Origin(BaseModel):
    sources: list[str]
    options: ReadOptions
    val_fraction: float
    dedup: bool = False
    files: list[SourceFile]
    revisions: dict[str, str]  # of hub datasets, which stay pinned

    @classmethod
    def read(cls, dataset: Path) -> "Origin | None":
        try:
            return cls.model_validate_json((dataset / ORIGIN).read_bytes()) if (dataset / ORIGIN).exists() else None
        except ValueError:
            raise damaged(str(dataset), f"{ORIGIN} cannot be read") from None

    def write(self, dataset: Path) -> None:
        write_file(dataset / ORIGIN, self.model_dump_json().encode())

    def change(self, dataset: Path, sources: Sequence[str], options: ReadOptions, val_fraction: float) -> str | None:
        """Say how the text that is asked for differs. Sources may move, and may be deleted once they are packed."""
        before, now = vars(self.options) | {"val_fraction": self.val_fraction}, vars(options)
        for key, value in (now | {"val_fraction": val_fraction}).items():
            if before[key] != value:
                return f"{key.removeprefix('hub_')}: {before[key]!r} -> {value!r}"
        found = [local_files(each, options, dataset) for each in sources if not each.startswith(HUB_PREFIX)]
        paths = [path.absolute() for each in found for path in each]
        if list(sources) == self.sources and not all(found):  # deleted, or named from another working directory
            paths = [Path(each.path) for each in self.files if Path(each.path).exists()]
        if list(sources) == self.sources:
            return self._edit(dataset, paths, complete=all(found))
        hub = [[each.startswith(HUB_PREFIX) and each for each in names] for names in (self.sources, sources)]
        moved = all(found) and (hub[0] == hub[1] or not any(hub[0] + hub[1])) and not self._edit(dataset, paths, True)
        return None if moved else f"sources: {self.sources} -> {list(sources)}"

    def _edit(self, dataset: Path, paths: list[Path], complete: bool) -> str | None:
        known = {each.path: each for each in self.files}
        if complete and len(paths) != len(self.files):
            example = min(set(map(str, paths)) ^ known.keys())
            return f"the sources have {len(paths):,} files, not {len(self.files):,}; see {example}"
        current = []
        for number, path in enumerate(paths):
            before = self.files[number] if complete else known[str(path)]
            if stamp(path)[0] != before.stamp[0]:
                return f"{path} has changed"
            current.append(
                before if stamp(path) == before.stamp else SourceFile.of(path).model_copy(update={"path": before.path})
            )
            if current[-1].xxh64 != before.xxh64:
                return f"{path} has changed"
        if complete and current != self.files:
            with suppress(OSError):  # a dataset may be read-only
                self.model_copy(update={"files": current}).write(dataset)
        return None
