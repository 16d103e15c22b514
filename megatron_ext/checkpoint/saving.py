"""Every rank writes its own pieces, and rank 0 then publishes the folder by one rename."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from data_pipeline.atomic import sync, write_file
from data_pipeline.errors import InputError

from .boxes import Index
from .store import (
    INDEX,
    RECORD,
    Checkpoint,
    DamagedError,
    Description,
    FileInfo,
    Record,
    checkpoint_folders,
    folder_name,
)


@dataclass(frozen=True)
class Piece:
    """A view of part of a logical tensor."""

    name: str
    full_shape: Index
    offset: Index
    values: Tensor


def save_checkpoint(
    run_dir: Path, step: int, updates: int, run: Description, pieces: Iterable[Piece], keep: int
) -> None:
    """Every rank must call this."""
    draft = run_dir / "checkpoints" / f".{folder_name(step)}.partial"
    file = f"rank-{dist.get_rank():05}.safetensors"
    tensors, listing = {}, []
    for piece in pieces:
        key = f"{piece.name}@{','.join(map(str, piece.offset))}"
        tensors[key] = piece.values.detach().to("cpu", copy=True)
        box = {"file": file, "key": key, "offset": piece.offset, "shape": tuple(piece.values.shape)}
        listing.append((piece.name, piece.full_shape, box))
    try:
        draft.mkdir(parents=True, exist_ok=True)
        save_file(tensors, draft / file)
        sync(draft / file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"the checkpoint of step {step} cannot be written ({error}); earlier ones are whole") from None

    written: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object((file, FileInfo.of(draft / file), listing), written, dst=0)
    if written is not None:
        _publish(draft, step, updates, run, written)
        _prune(run_dir, keep)


def _publish(draft: Path, step: int, updates: int, run: Description, written: list[Any]) -> None:
    index: dict[str, Any] = {}
    for _, _, listing in written:
        for name, shape, box in listing:
            index.setdefault(name, {"shape": shape, "boxes": []})["boxes"].append(box)
    write_file(draft / INDEX, json.dumps(index).encode())
    files = {file: info for file, info, _ in written} | {INDEX: FileInfo.of(draft / INDEX)}
    record = Record(step=step, updates=updates, run=run, files=files)
    write_file(draft / RECORD, record.model_dump_json(indent=2).encode())
    sync(draft)
    draft.rename(draft.with_name(folder_name(step)))
    sync(draft.parent)


def _prune(run_dir: Path, keep: int) -> None:
    """A checkpoint that once ended the run stays: it may be some student's teacher, or a result."""
    for folder in checkpoint_folders(run_dir)[:-keep]:
        try:
            if Checkpoint.open(folder).finished:
                continue
        except DamagedError:
            continue
        # Renamed first, so that a kill cannot leave half of it under a checkpoint's name.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))


def remove_drafts(run_dir: Path) -> None:
    for draft in (run_dir / "checkpoints").glob(".step-*.partial"):
        shutil.rmtree(draft)
