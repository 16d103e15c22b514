"""Computes a teacher's states for a run's rows once, and stores them as MDS shards."""

import json
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.load.loader import Loader
from data_pipeline.load.shards import Shards
from data_pipeline.locks import locked
from data_pipeline.manifest import SPLITS, checksum
from data_pipeline.mds import is_written, write_index, write_shard
from data_pipeline.writing import rows_per_shard

from ..checkpoint.pretrained import load_teacher
from ..checkpoint.store import Checkpoint
from ..engine.backends import resolve_backends
from ..launch.stopping import StopRequest
from ..model.batch import Batch
from ..model.documents import documents_in
from ..monitoring.progress import in_bytes, say
from ..parallel.mesh import on_rank_zero
from ..training.run import Run

FORMAT = 1
STATES_RECORD = "states.json"
MAX_SHARD_ROWS = 256  # so that narrow states are also spread over the ranks, and a kill loses little


@dataclass(frozen=True)
class Store:
    """Holds the states of one source's rows in one split, in the order in which the run lists those rows."""

    folder: Path
    source: int
    split: str
    rows: int
    row_bytes: int
    record: dict[str, Any]

    @property
    def shard_rows(self) -> int:
        return min(MAX_SHARD_ROWS, rows_per_shard(self.row_bytes))

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    def rows_of(self, shard: int) -> range:
        return range(shard * self.shard_rows, min(self.rows, (shard + 1) * self.shard_rows))

    def missing(self) -> list[int]:
        whole = (self.folder / "index.json").exists()
        return [] if whole else [shard for shard in range(self.shards) if not is_written(self.folder, shard)]


def plan_states(run: Run, teacher: Checkpoint | None, width: int) -> list[Store]:
    """Print the size, and reject stores that do not match or fit. `teacher` is None until it is trained."""
    stores = _stores(run, teacher, width)
    needed = Counter[int]()  # bytes, by disk
    for store in stores:
        _check_record(store)
        existing = next(folder for folder in (store.folder, *store.folder.parents) if folder.exists())
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        needed[disk] += sum(len(store.rows_of(shard)) for shard in store.missing()) * store.row_bytes
        if needed[disk] > free:
            raise InputError(
                f"teacher.states: they need {in_bytes(needed[disk])} and {existing} has {in_bytes(free)} free; "
                "use teacher.states=online, or set teacher.states_path to a larger disk"
            )
    total, left = sum(store.rows * store.row_bytes for store in stores), sum(needed.values())
    say(f"Stored teacher states take {in_bytes(total)}, of which {in_bytes(left)} is still to be written")
    return stores


def with_stored_states(run: Run, teacher: Checkpoint, device: torch.device, stop: StopRequest) -> Run:
    """Write the missing states. Every rank must call this; each loads the whole teacher and writes its share."""
    width = teacher.record.run.model.dim
    stores = _stores(run, teacher, width)
    with ExitStack() as locks:
        work = on_rank_zero(lambda: _begin(stores, locks))
        if ours := work[dist.get_rank() :: dist.get_world_size()]:
            _compute(run, teacher, ours, device, stop)
        stop.obey(device)
        on_rank_zero(lambda: _finish(stores))
    sources = [
        replace(source, states={store.split: store.folder for store in stores if store.source == number})
        for number, source in enumerate(run.mixture.sources)
    ]
    return replace(run, mixture=replace(run.mixture, sources=sources))


def _stores(run: Run, teacher: Checkpoint | None, width: int) -> list[Store]:
    stores, settings = [], run.recipe.teacher
    for number, source in enumerate(run.mixture.sources):
        if source.dataset.cache and not settings.states_path:
            raise InputError(f"teacher.states_path: states cannot lie beside {source.dataset.location}; name a folder")
        for split in SPLITS:
            rows = len(source.rows(split))
            record = {
                "format": FORMAT,
                "teacher": teacher.id if teacher else None,
                "layer": settings.layer,
                "precision": run.recipe.train.precision.replace("fp8", "bf16"),  # a teacher stays in bf16
                "dataset": source.dataset.manifest.id,
                "rows": [split, rows, run.recipe.data.subset_seed if split == "train" else 0],
            }
            folder = Path(source.dataset.location) / "teacher-states" / checksum(json.dumps(record).encode())
            if settings.states_path:
                folder = Path(settings.states_path) / str(number) / split
                has_val = split == "val" and (folder / STATES_RECORD).exists()
                if has_val and _record_in(folder).get("rows") != record["rows"]:
                    folder = folder.with_name(f"val-{rows}")  # validation.rows may change in a run
            stores.append(Store(folder, number, split, rows, 2 * width * run.mixture.seq_len, record))
    return stores


def _record_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / STATES_RECORD).read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"teacher.states: {folder / STATES_RECORD} is damaged; remove its folder") from None


def _check_record(store: Store) -> None:
    if not (store.folder / STATES_RECORD).exists():
        if any(store.folder.glob("[!.]*")):
            raise InputError(f"teacher.states_path: {store.folder} holds other files; choose another folder")
        return
    found = _record_in(store.folder)
    causes = {"teacher": "another teacher", "dataset": "other data", "rows": "other rows of the data"}
    for key, value in store.record.items():
        if found.get(key) != value:
            cause = causes.get(key, f"another {key}")
            raise InputError(f"teacher.states_path: {store.folder} holds states from {cause}; choose another folder")


def _begin(stores: list[Store], locks: ExitStack) -> list[tuple[Store, int]]:
    for store in stores:
        if not (store.folder / "index.json").exists():
            store.folder.mkdir(parents=True, exist_ok=True)
            locks.enter_context(locked(store.folder / ".lock"))  # students of one teacher may start together
        _check_record(store)
        if not (store.folder / STATES_RECORD).exists():
            write_file(store.folder / STATES_RECORD, json.dumps(store.record).encode())
    work = [(store, shard) for store in stores for shard in store.missing()]
    if work:
        say(f"Writing {len(work):,} shards of teacher states to {stores[0].folder.parent}")
    return work


def _finish(stores: list[Store]) -> None:
    for store in stores:
        write_index(store.folder, store.shards)
        Shards(str(store.folder), (store.folder / "index.json").read_bytes()).check(contents=False)


def _compute(
    run: Run, checkpoint: Checkpoint, work: list[tuple[Store, int]], device: torch.device, stop: StopRequest
) -> None:
    teacher = load_teacher(checkpoint, run.recipe.teacher.layer, device, run.dtype)
    loader = Loader(run.mixture, run.order(), range(0), 0)
    backend = resolve_backends(run.recipe.speed, device, run.dtype, [run.model, teacher.config]).attention

    def states_of(rows: torch.Tensor) -> Any:
        documents = documents_in(Batch.unpack(rows).flipped(), backend, device)
        # The states are normalised, so fp16's range is enough, and it keeps three more bits than bf16.
        return teacher.states(Batch.unpack(rows.to(device)), documents).half().cpu().numpy()

    for store, shard in tqdm(work, "teacher states", unit=" shards", disable=True if dist.get_rank() else None):
        if stop.reason():
            return
        rows = torch.from_numpy(loader.read(store.split, [(store.source, row) for row in store.rows_of(shard)]).ints)
        states = np.concatenate([states_of(part) for part in rows.split(run.recipe.train.micro_batch)])
        write_shard(store.folder, shard, len(states), [{"states": row} for row in states])
