"""Every rank writes its own pieces while training goes on, and rank 0 then publishes the folder by one rename.

The ranks' writers meet only through the folder, so they need no collective beside those of training.
"""

import json
import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from data_pipeline.atomic import sync, write_file
from data_pipeline.errors import InputError

from ..config.recipe import Recipe
from .boxes import Index, write_tensors
from .store import INDEX, RECORD, SAVED, FileInfo, Record, folder_name, whole_checkpoints
from .waiting import waits


@dataclass(frozen=True)
class Piece:
    """A view of part of a logical tensor."""

    name: str
    full_shape: Index
    offset: Index
    values: Tensor


class Saver:
    """Every rank makes the same calls. One checkpoint at most is under way."""

    def __init__(self, recipe: Recipe, rank: int, ranks: int) -> None:
        self.run_dir, self.recipe, self.rank, self.ranks = Path(recipe.run_dir), recipe, rank, ranks
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, record: Record, pieces: Iterable[Piece]) -> None:
        """Returns as soon as the pieces are copied to host memory. The record's `files` are filled in later."""
        self.wait()
        file = f"rank-{self.rank:05}.safetensors"
        tensors, listing = {}, []
        for piece in pieces:
            key = f"{piece.name}@{','.join(map(str, piece.offset))}"
            tensors[key] = piece.values.detach().to("cpu", copy=True)
            box = {"file": file, "key": key, "offset": piece.offset, "shape": tuple(piece.values.shape)}
            listing.append((piece.name, piece.full_shape, box))
        # A daemon, since rank 0 would wait for ever for the file of a rank that has failed.
        self._writer = threading.Thread(target=self._write, args=(record, file, tensors, listing), daemon=True)
        self._writer.start()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def wait(self) -> None:
        """Until this rank's file is written or, on rank 0, until the checkpoint is published."""
        if self._writer is not None:
            self._writer.join()
        self.check()

    def _write(self, record: Record, file: str, tensors: dict[str, Tensor], listing: list[Any]) -> None:
        draft = draft_folder(self.run_dir, record.step)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            write_tensors(tensors, draft / file)
            tensors.clear()
            sync(draft / file)
            receipt = {"file": file, "info": FileInfo.of(draft / file).model_dump(), "listing": listing}
            write_file(draft / f"{file}.json", json.dumps(receipt).encode())
            if self.rank == 0:
                publish(draft, record.model_copy(update={"files": self._join(draft)}))
                prune(self.run_dir, self.recipe)
        except (OSError, SafetensorError) as error:
            self._error = InputError(
                f"the checkpoint of step {record.step} cannot be written ({error}); earlier ones are whole"
            )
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
        write_file(draft / INDEX, json.dumps(index).encode())
        return files | {INDEX: FileInfo.of(draft / INDEX)}


def draft_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f".{folder_name(step)}.partial"


def publish(draft: Path, record: Record) -> None:
    write_file(draft / RECORD, record.model_dump_json(indent=2).encode())
    sync(draft)
    draft.rename(draft.with_name(folder_name(record.step)))
    sync(draft.parent)
    (draft.parent.parent / SAVED).touch()


def prune(run_dir: Path, recipe: Recipe) -> None:
    """Only whole checkpoints count towards `keep`. One that ended the run stays: it may be some student's teacher."""
    retention = recipe.checkpoint
    for checkpoint in whole_checkpoints(run_dir)[: -retention.keep]:
        step = checkpoint.record.step
        milestone = retention.keep_every and step % retention.keep_every == 0
        if not (checkpoint.finished or milestone or waits(checkpoint, recipe.evaluation)):
            # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
            shutil.rmtree(checkpoint.folder.rename(draft_folder(run_dir, step)))


def remove_drafts(run_dir: Path) -> None:
    for draft in (run_dir / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(draft)
