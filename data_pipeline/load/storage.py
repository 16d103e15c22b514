"""Reads a dataset's files from a local folder, or from object storage through a bounded cache."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenacity import stop_after_attempt

from ..errors import InputError
from ..locks import locked
from ..retries import retrying

FIRST_ATTEMPTS = 5


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith("dbfs:")


class Downloader:
    """Downloads files, reusing one client and its connection."""

    def __init__(self) -> None:
        self._client: Any = None

    def __call__(self, url: str, target: Path, size: int | None = None) -> None:
        """Download a file. One whose `size` an index has given is worth more patience than a mistyped URL."""
        attempts = retrying(url, lambda error: not isinstance(error, FileNotFoundError | KeyboardInterrupt))
        try:
            (attempts if size else attempts.copy(stop=stop_after_attempt(FIRST_ATTEMPTS)))(
                self._once, url, target, size
            )
        except Exception as error:  # each cloud's client has errors of its own
            raise InputError(f"{url} cannot be downloaded: {' '.join(str(error).split())}") from None

    def _once(self, url: str, target: Path, size: int | None) -> None:
        from streaming.base.storage import CloudDownloader

        client, self._client = self._client or CloudDownloader.get(url), None  # one that fails is not used again
        target.unlink(missing_ok=True)  # or the client would take what is left of a failure for the file
        client.download(url, str(target))
        if not target.exists() or target.stat().st_size < (size or 0):
            raise ConnectionResetError("it was cut short")
        self._client = client


def read_bytes(location: str, name: str) -> bytes:
    """Read a small file, bypassing the cache."""
    if not is_remote(location):
        return (Path(location) / name).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        Downloader()(f"{location.rstrip('/')}/{name}", Path(folder) / "file")
        return (Path(folder) / "file").read_bytes()


@dataclass(frozen=True)
class Cache:
    """Caches shards on this node for all its processes and jobs, and evicts the least recently used first.

    All its state is the files themselves, so a kill leaves nothing to block the next start.
    """

    folder: Path
    limit: int  # bytes
    private: bool = False  # it lies where others write too, so it takes half of the free space at most

    @classmethod
    def on_this_node(cls, limit: int) -> "Cache":
        """Return a cache in the temporary folder. It has the host's name, since a site may share that among nodes."""
        return cls(Path(tempfile.gettempdir(), f"foresight-{os.getuid()}-{socket.gethostname()}"), limit, True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Name the folder anew in each rank, since a job is planned on one node and runs on many."""
        return (Cache.on_this_node, (self.limit,)) if self.private else (Cache, (self.folder, self.limit))

    def fetch(self, target: Path, size: int, download: Callable[[Path], None]) -> None:
        """Make sure that `target`, a path inside the cache, holds the shard."""
        if size > self.limit:
            raise InputError(f"data.cache_limit: {self.limit:,} bytes cannot hold one shard of {size:,}; raise it")
        if self.private:
            self.folder.mkdir(0o700, exist_ok=True)
            if self.folder.lstat().st_uid != os.getuid():
                raise InputError(
                    f"data.cache_dir: {self.folder} is another user's; set this key to a folder of your own"
                )
        if self._touch(target):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # One download at a time keeps the bound exact, and still outruns a node's training many times over.
        with locked(self.folder / ".lock"):
            if self._touch(target):
                return
            incoming = self.folder / ".incoming"
            shutil.rmtree(incoming, ignore_errors=True)
            self._evict_for(size)
            download(incoming / "shard")
            (incoming / "shard").replace(target)

    @staticmethod
    def _touch(path: Path) -> bool:
        with suppress(FileNotFoundError):
            os.utime(path)
            return True
        return False

    def _evict_for(self, size: int) -> None:
        # The pattern is narrow so that a user's own datasets in this folder are never taken for cached ones.
        paths = self.folder.glob("cached-*/*/*.mds")
        shards = sorted((path.stat().st_mtime_ns, path.stat().st_size, path) for path in paths)
        held = sum(shard_size for _, shard_size, _ in shards)
        room = (held + shutil.disk_usage(self.folder).free) // 2 if self.private else self.limit
        excess = held + size - min(self.limit, room)
        for _, shard_size, path in shards:
            if excess <= 0:
                return
            path.unlink()
            excess -= shard_size

    def folder_for(self, dataset_id: str) -> Path:
        return self.folder / f"cached-{dataset_id}"
