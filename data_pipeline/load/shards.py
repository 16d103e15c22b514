"""Gives random access to one folder of MDS shards.

This uses mosaicml-streaming's readers and downloaders but not its iterator, whose order depends on the layout.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from ..manifest import damaged, file_checksum
from .storage import Cache, Downloader


class Shards:
    """Every shard but the last has the same number of rows. Each is checked against its checksum before use."""

    def __init__(self, location: str, index: bytes, cache: Cache | None = None, folder: Path | None = None) -> None:
        """With a cache, `location` is a URL and `folder` is its place in the cache."""
        self.location = location
        self.cache = cache
        self.folder = folder or Path(location)
        self.entries: list[dict[str, Any]] = json.loads(index)["shards"]
        self._readers: dict[int, Any] = {}
        self._downloader = Downloader()

    def shard_of(self, row: int) -> int:
        return row // int(self.entries[0]["samples"])

    def size_of(self, shard: int) -> int:
        return int(self.entries[shard]["raw_data"]["bytes"])

    def __getitem__(self, row: int) -> dict[str, Any]:
        shard, index = divmod(row, self.entries[0]["samples"])
        while True:
            self.fetch(shard)
            try:
                return dict(self._readers[shard][index])
            except FileNotFoundError:
                # Another process may evict a shard between our fetch and our read.
                if self.cache is None:
                    raise damaged(self.location, f"{self._name(shard)} is missing") from None

    def fetch(self, shard: int) -> None:
        """Make the shard ready to read."""
        from streaming.base.format import reader_from_json  # this import takes seconds

        name = self._name(shard)
        if self.cache is not None:
            self.cache.fetch(self.folder / name, self.size_of(shard), partial(self._download, shard))
        if shard not in self._readers:
            if self.cache is None:
                self._verify(shard, self.folder / name)
            reader = reader_from_json(str(self.folder), None, self.entries[shard])
            reader.validate(allow_unsafe_types=False)
            self._readers[shard] = reader

    def check(self, contents: bool) -> None:
        """Check that every local shard is there at its full size and, with `contents`, unchanged."""
        for shard in range(len(self.entries)):
            self._verify(shard, self.folder / self._name(shard), contents)

    def _name(self, shard: int) -> str:
        return str(self.entries[shard]["raw_data"]["basename"])

    def _download(self, shard: int, path: Path) -> None:
        self._downloader(f"{self.location}/{self._name(shard)}", path, self.size_of(shard))
        self._verify(shard, path)

    def _verify(self, shard: int, path: Path, contents: bool = True) -> None:
        name = self._name(shard)
        if not path.is_file():
            raise damaged(self.location, f"{name} is missing")
        if path.stat().st_size != self.size_of(shard):
            raise damaged(self.location, f"{name} has {path.stat().st_size:,} bytes, not {self.size_of(shard):,}")
        if contents and file_checksum(path) != self.entries[shard]["raw_data"]["hashes"]["xxh64"]:
            raise damaged(self.location, f"{name} does not match its checksum")
