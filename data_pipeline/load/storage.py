"""Reads a dataset's files from a local folder, or from object storage through a bounded cache."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError

DOWNLOAD_ATTEMPTS = 4


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith("dbfs:")


class Downloader:
    """Downloads files, reusing one client and its connection."""

    def __init__(self) -> None:
        self._client: Any = None

    def __call__(self, url: str, target: Path) -> None:
        from streaming.base.storage import CloudDownloader
        from streaming.base.util import retry

        try:
            self._client = self._client or CloudDownloader.get(url)
            attempts = retry(clean_up_fn=self._client.clean_up, num_attempts=DOWNLOAD_ATTEMPTS, initial_backoff=0.5)
            attempts(self._client.download)(url, str(target))
        except Exception as error:  # each cloud's client has errors of its own
            raise InputError(f"{url} cannot be downloaded: {' '.join(str(error).split())}") from None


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

    def fetch(self, target: Path, size: int, download: Callable[[Path], None]) -> None:
        """Make sure that `target`, a path inside the cache, holds the shard."""
        if size > self.limit:
            raise InputError(f"data.cache_limit: {self.limit:,} bytes cannot hold one shard of {size:,}; raise it")
        if self._touch(target):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # One download at a time keeps the bound exact, and still outruns a node's training many times over.
        with filelock.FileLock(self.folder / ".lock"):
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
        excess = sum(shard_size for _, shard_size, _ in shards) + size - self.limit
        for _, shard_size, path in shards:
            if excess <= 0:
                return
            path.unlink()
            excess -= shard_size

    def folder_for(self, dataset_id: str) -> Path:
        return self.folder / f"cached-{dataset_id}"
