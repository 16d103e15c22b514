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
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Never

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from tqdm import tqdm

from ..atomic import write_file
from ..chat import CHAT, ChatTemplate
from ..errors import InputError
from ..locks import locked
from ..manifest import FORMAT, MANIFEST, SPLITS, Frequencies, Manifest, SplitCounts, checksum
from ..mds import is_written, write_index
from ..processes import cores, ordered_map, worker_pool
from ..tokenizer import load_tokenizer
from ..writing import SHARD_BYTES, rows_per_shard, token_dtype, write_manifest
from .duplicates import find_repeats, without
from .formats import ReadOptions
from .origin import Origin, SourceFile
from .packing import Shard, chat_shards, text_shards
from .parts import FLAWS, KINDS, Part, Stream, batches, encode, encode_chats
from .sources import FileUnit, describe, find_units

WORK = "unfinished"
REVISIONS = "revisions.json"
PLAN = "foresight-plan"  # marks the work folder as ours, and names all the parts that the ranks were given
FILES, SOURCE_FILES = "files.json", TypeAdapter(list[SourceFile])
MAX_SEQ_LEN = 1 << 24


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
        if options.chat and (options.column != ReadOptions.column or options.separator):
            raise InputError("a chat has its own columns, and takes neither a text column nor a separator")
        self.sources, self.options, self.dedup = list(sources), options, dedup
        # All ranks must read one revision of a hub dataset, though it may change while they work.
        pinned, self.patient = out / WORK / REVISIONS, patient
        self.revisions: dict[str, str] = json.loads(pinned.read_bytes()) if pinned.exists() else {}
        self.units = find_units(sources, options, out, self.revisions)
        self.tokenizer_name = tokenizer
        self.tokenizer = load_tokenizer(tokenizer)
        self.vocab_size = self.tokenizer.vocab_size
        self.template = ChatTemplate.of(tokenizer, self.tokenizer) if options.chat else None
        self.others = {CHAT: self.template.model_dump_json(indent=2).encode()} if self.template else {}
        self.dtype = "uint32" if self.template else token_dtype(self.vocab_size)  # of the parts
        self.seq_len, self.val_fraction = seq_len, val_fraction
        self.out, self.work = out, out / WORK
        self.workers = workers or cores()
        self.shard_rows = rows_per_shard(seq_len * np.dtype(self.dtype).itemsize, shard_bytes)
        # Work is stored under a hash of all that it depends on, so that stale work is never resumed.
        chats = self.template and (self.others, seq_len)
        settings = checksum(repr((FORMAT, KINDS, options, val_fraction, self.tokenizer.files(), chats)).encode())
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
            if self.template:
                Path(folder, CHAT).write_bytes(self.others[CHAT])
                encode_batch = partial(encode_chats, Path(folder), self.seq_len, self.val_fraction)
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
        empty, flawed = 0, np.zeros(len(FLAWS), np.int64)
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
        documents = {split: sum(stream.documents for stream in streams[split]) for split in SPLITS}
        total = sum(documents.values())
        if flawed[0]:
            _log(f"{flawed[0]:,} of {total:,} documents held half of a surrogate pair, which is now U+FFFD.")
        if flawed[1]:
            _log(f"WARNING: tokenizer {self.tokenizer_name} alters {flawed[1]:,} of {total:,} documents.")
        for count, why in zip(
            flawed[2:],
            (f"are longer than a row of {self.seq_len:,} tokens", "have no turn whose role is `assistant`"),
            strict=True,
        ):
            if count:
                _log(f"Left out {count:,} of {total + flawed[2:].sum():,} conversations, which {why}.")
        if not documents["train"]:
            cause = "every conversation was left out" if flawed[2:].any() else "no text found"
            cause = "every document went to validation; lower --val-fraction" if documents["val"] else cause
            raise InputError(f"the training split is empty: {cause}")

        with self._lock("merge"):
            counts -= self._deduplicate(streams, total)
            shards = {split: self._shards(self.out / split, streams[split]) for split in SPLITS}
            splits = {split: self._count(streams[split], shards[split]) for split in SPLITS}
            self._drop_stale_shards()
            for split in SPLITS:
                self._write_split(self.out / split, shards[split])
            frequencies = Frequencies(counts[0], counts[1], self._count_targets(shards["train"]))
            self._origin().write(self.out)
            sizes = self.seq_len, self.shard_rows, splits
            manifest = write_manifest(self.out, self.tokenizer, self.tokenizer_name, *sizes, frequencies, self.others)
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

    def _count(self, streams: list[Stream], shards: Sequence[Shard]) -> SplitCounts:
        tokens = sum(stream.tokens for stream in streams)
        documents = sum(stream.documents for stream in streams)
        return SplitCounts(rows=sum(shard.rows for shard in shards), tokens=tokens, documents=documents)

    def _drop_stale_shards(self) -> None:
        """Delete the shards that a killed merge left, unless it had the same input."""
        key = checksum(repr((self.keys, self.seq_len, self.shard_rows, self.dedup)).encode())
        record = self.work / "merge" / "key"
        if not record.exists() or record.read_text() != key:
            for split in SPLITS:
                shutil.rmtree(self.out / split, ignore_errors=True)
            record.write_text(key)

    def _shards(self, folder: Path, streams: list[Stream]) -> Sequence[Shard]:
        sizes = self.seq_len, self.shard_rows, self.tokenizer.eos
        if self.template:
            return chat_shards(folder, streams, *sizes, token_dtype(self.vocab_size))
        return text_shards(folder, streams, *sizes)

    def _write_split(self, folder: Path, shards: Sequence[Shard]) -> None:
        write = methodcaller("write")
        missing = [] if (folder / "index.json").exists() else [s for s in shards if not is_written(folder, s.number)]
        if missing:
            with worker_pool(self.workers) as pool, _progress(f"packing {folder.name}", " shards", len(missing)) as bar:
                # Writing a single shard takes less time than starting a worker.
                in_workers = ordered_map(pool, write, missing, 2 * self.workers)
                for _ in in_workers if len(missing) > 1 else map(write, missing):
                    bar.update()
        write_index(folder, len(shards))

    def _count_targets(self, shards: Sequence[Shard]) -> NDArray[np.int64]:
        targets = np.zeros(self.seq_len + 1, np.int64)
        for shard in shards:
            targets += np.bincount(shard.labels(), minlength=len(targets))
        return targets


def _progress(description: str, unit: str, total: int | None = None) -> "tqdm[Never]":
    interval = 0.2 if sys.stderr.isatty() else 30  # keeps a log file short
    return tqdm(desc=description, unit=unit, total=total, unit_scale=total is None, mininterval=interval)


def _log(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
