"""Stores tensors as boxes (rectangular slices) in safetensors files, so any parallel layout can read any other's."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from data_pipeline.errors import InputError

Index = tuple[int, ...]


class Box(BaseModel):
    file: str
    key: str
    offset: Index
    shape: Index


class Stored(BaseModel):
    shape: Index
    boxes: list[Box]


def boxes_of(flat: Tensor, start: int, shape: Index, origin: Index) -> Iterator[tuple[Index, Tensor]]:
    """Split a ZeRO partition, a shard's flat elements from `start`, into views with their offsets in the full tensor.

    The shard has `shape` and lies at `origin`. A matrix gives three at most: part of a row, rows, part of a row.
    """
    if not shape:
        yield from [((), flat.view(()))] if len(flat) else []
        return
    row_size = math.prod(shape[1:])
    while len(flat):
        row, within = divmod(start, row_size)
        if within or len(flat) < row_size:
            taken = min(len(flat), row_size - within)
            for offset, view in boxes_of(flat[:taken], within, shape[1:], origin[1:]):
                yield (origin[0] + row, *offset), view[None]
        else:
            taken = len(flat) // row_size * row_size
            yield (origin[0] + row, *origin[1:]), flat[:taken].view(-1, *shape[1:])
        flat, start = flat[taken:], start + taken


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the usual permissions; the library would leave it readable by its owner alone."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # as on a full disk
        raise OSError(f"{path.name} cannot be written: {error}") from None
    path.chmod(mode)


class TensorFiles:
    def __init__(self, folder: Path, tensors: dict[str, Stored]) -> None:
        self.folder, self.tensors = folder, tensors
        self._open: Any = cache(lambda file: safe_open(folder / file, "pt"))

    @classmethod
    def whole(cls, folder: Path, files: Sequence[str]) -> "TensorFiles":
        """Open files in which each tensor is one box, under its own name."""
        reader = cls(folder, {})
        for file in files:
            for key in reader._open(file).keys():  # noqa: SIM118
                shape = tuple(reader._open(file).get_slice(key).get_shape())
                box = Box(file=file, key=key, offset=(0,) * len(shape), shape=shape)
                reader.tensors[key] = Stored(shape=shape, boxes=[box])
        return reader

    def require(self, name: str, shape: Index) -> None:
        if name not in self.tensors:
            raise InputError(f"{self.folder} has no tensor {name}")
        if self.tensors[name].shape != shape:
            raise InputError(f"{self.folder} holds {name} with shape {self.tensors[name].shape}, not {shape}")

    def dtype(self, name: str) -> torch.dtype:
        box = self.tensors[name].boxes[0]
        return self._open(box.file).get_slice(box.key)[:1].dtype

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        whole = torch.empty(self.tensors[name].shape, dtype=dtype)
        self.read_into(name, (0,) * whole.ndim, whole)
        return whole

    @torch.no_grad()
    def read_into(self, name: str, offset: Index, target: Tensor) -> None:
        """Fill `target`, the box at `offset`, reading only what overlaps it."""
        filled = 0
        for box in self.tensors[name].boxes:
            starts = [max(ours, theirs) for ours, theirs in zip(offset, box.offset, strict=True)]
            stops = [min(a + m, b + n) for a, m, b, n in zip(offset, target.shape, box.offset, box.shape, strict=True)]
            if all(start < stop for start, stop in zip(starts, stops, strict=True)):
                file, overlap = self._open(box.file), _slices(starts, stops, box.offset)
                part = file.get_slice(box.key)[overlap] if starts else file.get_tensor(box.key)
                target[_slices(starts, stops, offset)] = part
                filled += part.numel()
        if filled != target.numel():
            raise InputError(f"{self.folder} is damaged: its pieces of {name} do not make a whole")


def _slices(starts: list[int], stops: list[int], origin: Index) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))
