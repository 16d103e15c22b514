"""Implements `data prepare`: tokenizes units in parallel, then cuts the joined token stream into rows and shards.

A shard is a fixed range of that stream, so the result does not depend on who tokenized what.
"""

import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Never

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from tqdm import tqdm

from ..atomic import write_file
from ..errors import InputError
from ..locks import locked
from ..manifest import FORMAT, MANIFEST, SPLITS, Frequencies, Manifest, SplitCounts, checksum
from ..mds import is_written, write_index
from ..processes import cores, ordered_map, worker_pool
from ..rows import Ints, pack
from ..tokenizer import load_tokenizer
from ..writing import SHARD_BYTES, rows_per_shard, token_dtype, write_manifest, write_rows
from .duplicates import find_repeats, without
from .formats import ReadOptions
from .origin import Origin, SourceFile
from .parts import KINDS, Part, Stream, batches, encode
from .sources import FileUnit, describe, find_units

WORK = "unfinished"
REVISIONS = "revisions.json"
PLAN = "foresight-plan"  # marks the work folder as ours, and names all the parts that the ranks were given
FILES, SOURCE_FILES = "files.json", TypeAdapter(list[SourceFile])
MAX_SEQ_LEN = 1 << 24
READ_TOKENS = 1 << 20


class Preparation:
    """Call `tokenize` on each rank, then `merge` once. After a kill, the same calls resume the work."""

    def __init__(
        self,
        sources: Sequence[str],
        tokenizer: str,
        seq_len: int,
        out: Path,
        val_fraction: float = 0.01,
        options: ReadOptions | None = None,
        workers: int | None = None,
        shard_bytes: int = SHARD_BYTES,
        patient: bool = False,
        dedup: bool = False,
    ) -> None:
        """With `patient`, wait for another process that is working on the same part instead of raising an error."""
        if not 2 <= seq_len <= MAX_SEQ_LEN:
            raise InputError(f"the row length must be between 2 and {MAX_SEQ_LEN:,}, not {seq_len}")
        if not 0 <= val_fraction < 1:
            raise InputError(f"the validation fraction must be at least 0 and below 1, not {val_fraction}")
        if (out / MANIFEST).exists():
            raise InputError(f"{out} already holds a dataset; remove it or choose another folder")
        if not (out / WORK / PLAN).exists() and (out.is_file() or any(path != out / WORK for path in out.rglob("*"))):
            raise InputError(f"{out} already exists and is not empty; remove it or choose another folder")
        options = options or ReadOptions()
        self.sources, self.options, self.dedup = list(sources), options, dedup
        # All ranks must read one revision of a hub dataset, though it may change while they work.
        pinned, self.patient = out / WORK / REVISIONS, patient
        self.revisions: dict[str, str] = json.loads(pinned.read_bytes()) if pinned.exists() else {}
        self.units = find_units(sources, options, out, self.revisions)
        self.tokenizer_name = tokenizer
        self.tokenizer = load_tokenizer(tokenizer)
        self.vocab_size = self.tokenizer.vocab_size
        self.dtype = token_dtype(self.vocab_size)
        self.seq_len, self.val_fraction = seq_len, val_fraction
        self.out, self.work = out, out / WORK
        self.workers = workers or cores()
        self.shard_rows = rows_per_shard(seq_len * np.dtype(self.dtype).itemsize, shard_bytes)
        # Work is stored under a hash of all that it depends on, so that stale work is never resumed.
        settings = checksum(repr((FORMAT, KINDS, options, val_fraction, self.tokenizer.files())).encode())
        self.keys = [checksum(f"{i} {settings} {unit.signature()}".encode()) for i, unit in enumerate(self.units)]

    def run(self) -> Manifest:
        self.tokenize()
        return self.merge()

    def tokenize(self, rank: int = 0, ranks: int = 1) -> None:
        assigned = range(rank, len(self.units), ranks)
        _log(describe(self.units))
        self.work.mkdir(parents=True, exist_ok=True)
        (self.work / PLAN).write_text(checksum(repr(self.keys).encode()))
        with locked(self.work / "lock"):
            write_file(self.work / REVISIONS, json.dumps(self.revisions).encode())
        with (
            tempfile.TemporaryDirectory(dir=self.work) as folder,
            worker_pool(self.workers) as pool,
            _progress("tokenizing", " tokens") as bar,
        ):
            self.tokenizer.save(Path(folder))
            encode_batch = partial(encode, Path(folder), self.dtype, self.val_fraction)
            for done, number in enumerate(assigned):
                bar.set_postfix_str(f"part {done + 1} of {len(assigned)}", refresh=False)
                with self._lock(self.keys[number]):
                    part = self._part(number)
                    if part.read:
                        _log(f"Part {number + 1}: {part.read:,} documents were already read.")
                    if not part.finished:
                        self._record_files(number)
                        texts = batches(itertools.islice(self.units[number].documents(), part.read, None))
                        for tokens in part.extend(ordered_map(pool, encode_batch, texts, 4 * self.workers)):
                            bar.update(tokens)

    def merge(self) -> Manifest:
        streams: dict[str, list[Stream]] = {split: [] for split in SPLITS}
        counts = np.zeros((2, self.vocab_size), np.int64)
        empty, flawed = 0, np.zeros(2, np.int64)
        for number in range(len(self.units)):
            part = self._part(number)
            if not part.finished:
                raise InputError(
                    f"part {number + 1} of {len(self.units)} is not tokenized; "
                    "let every rank finish, with the same sources and options, before the merge"
                )
            counts += part.counts
            empty += part.empty_documents
            flawed += part.flawed
            for split in SPLITS:
                streams[split].append(part.stream(split))
        if (self.work / PLAN).read_text() != checksum(repr(self.keys).encode()):
            raise InputError("the ranks were given more sources than the merge; give it the same ones")
        if empty:
            _log(f"Skipped {empty:,} empty document{'s' * (empty > 1)}.")
        splits = {split: self._count(streams[split]) for split in SPLITS}
        total = sum(each.documents for each in splits.values())
        if flawed[0]:
            _log(f"{flawed[0]:,} of {total:,} documents held half of a surrogate pair, which is now U+FFFD.")
        if flawed[1]:
            _log(f"WARNING: tokenizer {self.tokenizer_name} alters {flawed[1]:,} of {total:,} documents.")
        if not splits["train"].rows:
            cause = "every document went to validation; lower --val-fraction" if splits["val"].rows else "no text found"
            raise InputError(f"the training split is empty: {cause}")

        with self._lock("merge"):
            counts -= self._deduplicate(streams, total)
            splits = {split: self._count(streams[split]) for split in SPLITS}
            self._drop_stale_shards()
            for split in SPLITS:
                self._write_split(self.out / split, streams[split])
            frequencies = Frequencies(counts[0], counts[1], self._count_targets(streams["train"]))
            self._origin().write(self.out)
            manifest = write_manifest(
                self.out, self.tokenizer, self.tokenizer_name, self.seq_len, self.shard_rows, splits, frequencies
            )
        shutil.rmtree(self.work)
        return manifest

    def _deduplicate(self, streams: dict[str, list[Stream]], total: int) -> NDArray[np.int64]:
        """Report the exact duplicates and, if asked, drop them from `streams`. Return the training counts that went."""
        repeats = {split: find_repeats(streams[split]) for split in SPLITS}
        found, gone = (
            sum(int(marks.sum()) for each in repeats.values() for marks in each),
            np.zeros((2, self.vocab_size), np.int64),
        )
        fate = (
            "; they are dropped" if self.dedup else "; to drop them, prepare it with --dedup (in a recipe, dedup: true)"
        )
        _log(f"{found:,} of {total:,} documents ({found / total:.1%}) are exact duplicates{fate * bool(found)}.")
        if self.dedup and found:
            with worker_pool(self.workers) as pool:
                for split in SPLITS:
                    tasks = list(zip(streams[split], repeats[split], strict=True))
                    for number, (stream, counts) in enumerate(
                        ordered_map(pool, partial(without, self.vocab_size), tasks, self.workers)
                    ):
                        streams[split][number] = stream
                        gone += counts * (split == "train")
        return gone

    def _record_files(self, number: int) -> None:
        """Hash a unit's files where it is tokenized, so that the merge need not read the whole corpus."""
        paths = unit.paths if isinstance(unit := self.units[number], FileUnit) else ()
        write_file(self.work / self.keys[number] / FILES, SOURCE_FILES.dump_json(list(map(SourceFile.of, paths))))

    def _origin(self) -> Origin:
        files = [
            each for key in self.keys for each in SOURCE_FILES.validate_json((self.work / key / FILES).read_bytes())
        ]
        about = {"sources": self.sources, "options": self.options, "val_fraction": self.val_fraction}
        return Origin(**about, files=files, revisions=self.revisions, dedup=self.dedup)  # type: ignore[arg-type]

    def _part(self, number: int) -> Part:
        return Part(self.work / self.keys[number], self.dtype, self.vocab_size)

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        (self.work / name).mkdir(exist_ok=True)
        refusal = f"another process is preparing the same part of {self.out}; wait for it"
        with locked(self.work / name / "lock", None if self.patient else refusal):
            yield

    def _count(self, streams: list[Stream]) -> SplitCounts:
        tokens = sum(stream.tokens for stream in streams)
        documents = sum(stream.documents for stream in streams)
        return SplitCounts(rows=-(-tokens // self.seq_len), tokens=tokens, documents=documents)

    def _drop_stale_shards(self) -> None:
        """Delete the shards that a killed merge left, unless it had the same input."""
        key = checksum(repr((self.keys, self.seq_len, self.shard_rows, self.dedup)).encode())
        record = self.work / "merge" / "key"
        if not record.exists() or record.read_text() != key:
            for split in SPLITS:
                shutil.rmtree(self.out / split, ignore_errors=True)
            record.write_text(key)

    def _shards(self, folder: Path, streams: list[Stream]) -> list["_Shard"]:
        size = self.shard_rows * self.seq_len
        shards: list[_Shard] = []
        room = 0
        for stream in streams:
            start = 0
            while start < stream.tokens:
                if not room:
                    shards.append(_Shard(folder, len(shards), self.seq_len, self.tokenizer.eos, []))
                    room = size
                taken = min(room, stream.tokens - start)
                shards[-1].ranges.append((stream, start, start + taken))
                start, room = start + taken, room - taken
        return shards

    def _write_split(self, folder: Path, streams: list[Stream]) -> None:
        shards = self._shards(folder, streams)
        missing = [] if (folder / "index.json").exists() else [s for s in shards if not is_written(folder, s.number)]
        if missing:
            with worker_pool(self.workers) as pool, _progress(f"packing {folder.name}", " shards", len(missing)) as bar:
                # Writing a single shard takes less time than starting a worker.
                in_workers = ordered_map(pool, _Shard.write, missing, 2 * self.workers)
                for _ in in_workers if len(missing) > 1 else map(_Shard.write, missing):
                    bar.update()
        write_index(folder, len(shards))

    def _count_targets(self, streams: list[Stream]) -> NDArray[np.int64]:
        targets = np.zeros(self.seq_len + 1, np.int64)
        for shard in self._shards(self.out, streams):
            ends = shard.ends()
            edges = np.union1d(ends, np.arange(0, ends[-1], self.seq_len))
            targets += np.bincount(np.diff(edges) - 1, minlength=len(targets))
        return targets


@dataclass(frozen=True)
class _Shard:
    folder: Path
    number: int
    seq_len: int
    padding: int
    ranges: list[tuple[Stream, int, int]]

    def ends(self) -> Ints:
        """Return the offsets at which documents end, followed by the shard's length."""
        ends, offset = [], 0
        for stream, start, stop in self.ranges:
            ends.append(stream.ends(start, stop) + offset)
            offset += stop - start
        return np.concatenate([*ends, [offset]])

    def tokens(self, start: int, stop: int) -> Ints:
        pieces = []
        for stream, first, last in self.ranges:
            if start < last - first and stop > 0:
                pieces.append(stream.read(first + max(0, start), min(last, first + stop)))
            start, stop = start - (last - first), stop - (last - first)
        return np.concatenate(pieces)

    def write(self) -> None:
        ends, stride = self.ends(), self.seq_len * max(1, READ_TOKENS // self.seq_len)
        rows = (
            row
            for start in range(0, ends[-1], stride)
            for row in pack(self.tokens(start, start + stride), ends - start, self.seq_len, self.padding)
        )
        write_rows(self.folder, self.number, -(-int(ends[-1]) // self.seq_len), rows, self.ranges[0][0].dtype)


def _progress(description: str, unit: str, total: int | None = None) -> "tqdm[Never]":
    interval = 0.2 if sys.stderr.isatty() else 30  # keeps a log file short
    return tqdm(desc=description, unit=unit, total=total, unit_scale=total is None, mininterval=interval)


def _log(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
