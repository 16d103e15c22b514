"""Saves checkpoints in the background: every rank writes its own shards, then rank 0 publishes them by one rename.

The writers synchronize only through the folder, so they add no collective to those of training.
"""

import json
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from data_pipeline.atomic import sync, write_file
from data_pipeline.errors import InputError

from ..config.recipe import Checkpointing, Evaluation
from ..runs.directory import RECORD, RunDirectory
from .boxes import Index, write_tensors
from .store import INDEX, CheckpointMetadata, FileInfo, waits, whole_checkpoints


@dataclass(frozen=True)
class TensorShard:
    """Holds a view of part of a full tensor, and its offset there."""

    name: str
    full_shape: Index
    offset: Index
    values: Tensor


class CheckpointSaver:
    """Writes one checkpoint at a time, on a thread. Every rank must make the same calls."""

    def __init__(
        self, run: RunDirectory, rank: int, ranks: int, extras: Mapping[str, bytes], then: Callable[[], None]
    ) -> None:
        """Rank 0 adds the files `extras` to each checkpoint, and calls `then` after it has published one."""
        self.run, self.rank, self.ranks, self.extras, self.then = run, rank, ranks, extras, then
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, record: CheckpointMetadata, shards: Iterable[TensorShard]) -> None:
        """Copy the shards to host memory and start writing them. The record's `files` are filled in later."""
        self.wait()
        file = f"rank-{self.rank:05}.safetensors"
        tensors, listing = {}, []
        for shard in shards:
            key = f"{shard.name}@{','.join(map(str, shard.offset))}"
            tensors[key] = shard.values.detach().to("cpu", copy=True)
            box = {"file": file, "key": key, "offset": shard.offset, "shape": tuple(shard.values.shape)}
            listing.append((shard.name, shard.full_shape, box))
        # A daemon, since rank 0 would wait for ever for the file of a rank that has failed.
        self._writer = threading.Thread(target=self._write, args=(record, file, tensors, listing), daemon=True)
        self._writer.start()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Wait until this rank's file is written or, on rank 0, until the checkpoint is published."""
        if self._writer is not None:
            self._writer.join()
        self.check()

    def _write(self, record: CheckpointMetadata, file: str, tensors: dict[str, Tensor], listing: list[Any]) -> None:
        draft = self.run.draft(record.step)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            write_tensors(tensors, draft / file)
            tensors.clear()
            sync(draft / file)
            receipt = {"file": file, "info": FileInfo.of(draft / file).model_dump(), "listing": listing}
            write_file(draft / f"{file}.json", json.dumps(receipt).encode())
            if self.rank == 0:
                publish(self.run, record.model_copy(update={"files": self._join(draft)}))
                self.then()
        except OSError as error:
            message = f"the checkpoint of step {record.step} cannot be written ({error}); earlier ones are whole"
            self._error = InputError(message)
        except Exception as error:
            self._error = error

    def _join(self, draft: Path) -> dict[str, FileInfo]:
        """Wait for every rank's receipt, and turn them into the index."""
        pause = 0.002
        while len(receipts := sorted(draft.glob("rank-*.json"))) < self.ranks:
            time.sleep(pause := min(1, 1.5 * pause))
        index: dict[str, Any] = {}
        files = {}
        for path in receipts:
            receipt = json.loads(path.read_bytes())
            files[receipt["file"]] = FileInfo(**receipt["info"])
            for name, shape, box in receipt["listing"]:
                index.setdefault(name, {"shape": shape, "boxes": []})["boxes"].append(box)
            path.unlink()
        for name, content in {INDEX: json.dumps(index).encode(), **self.extras}.items():
            write_file(draft / name, content)
            files[name] = FileInfo.of(draft / name)
        return files


def publish(run: RunDirectory, record: CheckpointMetadata) -> None:
    draft = run.draft(record.step)
    write_file(draft / RECORD, record.to_bytes())
    sync(draft)
    draft.rename(run.checkpoint(record.step))
    sync(run.checkpoints)
    run.saved_mark.touch()


def prune(run: RunDirectory, retention: Checkpointing, evaluation: Evaluation) -> None:
    """Delete old checkpoints. Only intact ones count towards `keep`; a final one stays, as it may be a teacher."""
    for checkpoint in whole_checkpoints(run)[: -retention.keep]:
        step = checkpoint.record.step
        milestone = retention.keep_every and step % retention.keep_every == 0
        if not (checkpoint.finished or milestone or waits(checkpoint, evaluation)):
            # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
            shutil.rmtree(checkpoint.folder.rename(run.draft(step)))
