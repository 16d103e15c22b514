"""Writes MDS shards, byte for byte as mosaicml-streaming's `MDSWriter` does.

That writer holds a shard in memory several times over, and importing it loads torch and transformers: seconds and
hundreds of megabytes in every process that prepares data.
"""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .atomic import sync, write_file
from .manifest import file_checksum

Sample = Mapping[str, NDArray[Any]]
INDEX = "index.json"


def shard_name(number: int) -> str:
    return f"shard.{number:05}.mds"


def is_written(folder: Path, number: int) -> bool:
    return (folder / f"{shard_name(number)}.json").exists()


def write_shard(folder: Path, number: int, count: int, samples: Iterable[Sample]) -> None:
    """Write one shard, then its entry for the index beside it. Shards can be written in any order, by any process."""
    rest = iter(samples)
    first = next(rest)
    names = sorted(first)
    config = {
        "column_encodings": [f"ndarray:{first[name].dtype.name}" for name in names],
        "column_names": names,
        "column_sizes": [None] * len(names),
        "compression": None,
        "format": "mds",
        "hashes": ["xxh64"],
        "size_limit": None,
        "version": 2,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / shard_name(number)
    with path.open("wb") as file:
        file.seek(4 * (count + 2))
        file.write(json.dumps(config).encode())
        offsets = [file.tell()]
        for sample in itertools.chain([first], rest):
            columns = [_encode(sample[name]) for name in names]
            offsets.append(offsets[-1] + file.write(b"".join([_uint32(map(len, columns)), *columns])))
        assert len(offsets) == count + 1
        file.seek(0)
        file.write(_uint32([count, *offsets]))
    sync(path)
    raw = {"basename": path.name, "bytes": offsets[-1], "hashes": {"xxh64": file_checksum(path)}}
    entry = config | {"raw_data": raw, "samples": count, "zip_data": None}
    write_file(folder / f"{path.name}.json", json.dumps(entry).encode())


def write_index(folder: Path, shards: int) -> None:
    """Join the shards' entries into the index."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = [folder / f"{shard_name(number)}.json" for number in range(shards)]
    if not (folder / INDEX).exists():
        index = {"version": 2, "shards": [json.loads(entry.read_bytes()) for entry in entries]}
        write_file(folder / INDEX, json.dumps(index, sort_keys=True).encode())
    for entry in entries:
        entry.unlink(missing_ok=True)


def _encode(array: NDArray[Any]) -> bytes:
    """Encode an array as one byte for its rank and its shape's integer width, then the shape, then the values."""
    width = next(width for width in range(4) if max(array.shape) < 1 << (8 << width))
    shape = b"".join(size.to_bytes(1 << width, "little") for size in array.shape)
    return bytes([array.ndim << 2 | width]) + shape + array.tobytes()


def _uint32(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, np.uint32).tobytes()
