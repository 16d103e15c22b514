"""Finds and reads checkpoints, and those that a run resumes from or has yet to evaluate. See docs/formats.md."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from torch import nn

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum, file_checksum

from ..config.model import LlamaConfig
from ..config.recipe import EarlierLengths, Evaluation, not_a_llama
from ..parallel.layers import placements
from ..runs.directory import RECORD, STEP, RunDirectory
from ..runs.lineage import Lineage
from .boxes import Stored, TensorFiles

FORMAT = 1
INDEX = "tensors.json"
WEIGHT = "weight/"
READERS = 16
CHECKSUM = "xxh64"  # the record's own, which those from before 0.4 lack
SCORE = "score.json"


class RunDescription(BaseModel):
    """Describes the run that a checkpoint belongs to."""

    model: LlamaConfig
    seq_len: int
    tokenizer: str  # the hash of its vocabulary
    reverse: bool
    last_step: int  # as planned when this was written
    earlier_lengths: EarlierLengths = []
    export_dtype: str
    adds_bos: bool = True  # read only where the checkpoint lacks its own tokenizer, as before 0.4
    objectives: dict[str, dict[str, Any]]
    teacher: str | None  # its checkpoint's id
    experiment: dict[str, Any]  # everything that a resumed run must not change
    parent: tuple[int, str] | None = None  # the step and the id of the checkpoint that it branched from
    lineage: Lineage = Lineage()
    row_length: int | None = None  # `seq_len` is the longest context that the model has had
    token_flops: float | None = None  # of a training step, plug-ins included
    shares: list[float] = []  # of the mixture's sources, unrounded

    @property
    def not_a_llama(self) -> str | None:
        """Say why the model cannot be exported, if it cannot."""
        return not_a_llama(self.objectives, self.experiment["model.frozen"])


class FileInfo(BaseModel):
    bytes: int
    xxh64: str

    @classmethod
    def of(cls, path: Path) -> "FileInfo":
        return cls(bytes=path.stat().st_size, xxh64=file_checksum(path))

    def describes(self, path: Path, contents: bool = True) -> bool:
        same_size = path.is_file() and path.stat().st_size == self.bytes
        return same_size and (not contents or file_checksum(path) == self.xxh64)


class CheckpointMetadata(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or damage to the name of the checksum would switch it off

    format: int = FORMAT
    step: int
    updates: int  # Adam's count, which leaves out skipped steps
    run: RunDescription
    files: dict[str, FileInfo]
    recent_norms: list[float] = []  # of the gradient, against which a spike is judged
    skipped_in_a_row: int = 0

    def to_bytes(self) -> bytes:
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {CHECKSUM: checksum(json.dumps(fields).encode())}, indent=2).encode()


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: CheckpointMetadata

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            fields = json.loads((folder / RECORD).read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"checkpoint {folder} has format {fields['format']}, which needs a newer Foresight")
            if (stored := fields.pop(CHECKSUM, None)) and stored != checksum(json.dumps(fields).encode()):
                raise DamagedError(f"checkpoint {folder} is damaged: {RECORD} does not match its checksum")
            checkpoint = cls(folder, CheckpointMetadata.model_validate(fields))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise DamagedError(f"checkpoint {folder} is damaged: {RECORD} cannot be read") from None
        if folder.match(STEP) and folder.name != RunDirectory(folder).checkpoint(step := checkpoint.record.step).name:
            raise DamagedError(f"checkpoint {folder} is damaged: its {RECORD} is that of step {step}")
        for name, info in checkpoint.record.files.items():
            if not info.describes(folder / name, contents=False):
                raise DamagedError(f"checkpoint {folder} is damaged: {name} is missing or cut short")
        return checkpoint

    @classmethod
    def latest(cls, path: Path) -> "Checkpoint":
        """Open the newest checkpoint of the run at `path`, or `path` itself if it is a checkpoint."""
        if (path / RECORD).exists():
            return cls.open(path)
        if not (folders := RunDirectory(path).checkpoint_folders()):
            raise InputError(f"{path} is neither a checkpoint nor a run that has one")
        return cls.open(folders[-1])

    @staticmethod
    def is_named_by(path: Path) -> bool:
        """Say whether `path` is a checkpoint or a run, as opposed to a model in another format."""
        return (path / RECORD).exists() or RunDirectory(path).exists

    @property
    def id(self) -> str:
        return checksum("".join(info.xxh64 for info in self.record.files.values()).encode())

    @property
    def run(self) -> RunDirectory:
        return RunDirectory.containing(self.folder)

    @property
    def finished(self) -> bool:
        return self.record.step == self.record.run.last_step

    def mark_finished(self, earlier_lengths: EarlierLengths) -> None:
        """Make this the last checkpoint of a run that was planned to go further. Its id stays."""
        run = self.record.run.model_copy(update={"last_step": self.record.step, "earlier_lengths": earlier_lengths})
        write_file(self.folder / RECORD, self.record.model_copy(update={"run": run}).to_bytes())

    def verify(self) -> None:
        """Check the files' contents against their checksums; `open` checks only their sizes."""
        files = self.record.files
        with ThreadPoolExecutor(READERS) as threads:
            for name, found in zip(files, threads.map(FileInfo.of, map(self.folder.joinpath, files)), strict=True):
                if found != files[name]:
                    raise DamagedError(f"checkpoint {self.folder} is damaged: {name} does not match its checksum")

    def tensors(self) -> TensorFiles:
        return TensorFiles(self.folder, self._index)

    @cached_property
    def _index(self) -> dict[str, Stored]:
        return {name: Stored(**fields) for name, fields in json.loads((self.folder / INDEX).read_bytes()).items()}


def whole_checkpoints(run: RunDirectory) -> list[Checkpoint]:
    whole = []
    for folder in run.checkpoint_folders():
        with suppress(DamagedError, FileNotFoundError):  # the run may be removing it
            whole.append(Checkpoint.open(folder))
    return whole


class DamagedError(InputError):
    """A checkpoint's files are missing, truncated or corrupt."""


def load_weights(module: nn.Module, files: TensorFiles, prefix: str) -> None:
    """Fill each of the module's shards from the tensor named `prefix`, a dot, and the parameter's name."""
    for place in placements(module, prefix):
        files.require(place.name, place.full_shape)
        files.read_into(place.name, place.offset, place.parameter)


def newest_whole(run: RunDirectory, contents: bool) -> tuple[Checkpoint | None, dict[Path, DamagedError]]:
    """Return the newest intact checkpoint (None if the run never had one) and any newer damaged ones. Read-only."""
    damaged: dict[Path, DamagedError] = {}
    for folder in reversed(run.checkpoint_folders()):
        try:
            checkpoint = Checkpoint.open(folder)
            if contents:
                checkpoint.verify()
            return checkpoint, damaged
        except DamagedError as error:
            damaged[folder] = error
    if damaged or run.saved_mark.exists() or run.export.exists():
        cause = "; ".join(map(str, damaged.values())) or "its checkpoints are gone"
        raise InputError(
            f"run_dir: {run.path} has no usable checkpoint ({cause}); restore one, or start over in a new run_dir"
        )
    return None, damaged


def recover(run: RunDirectory) -> Checkpoint | None:
    """Return the checkpoint to resume from, and set damaged ones aside to be saved again. Hold the run's lock."""
    for draft in run.checkpoints.glob(".step-*.partial"):
        shutil.rmtree(draft)
    checkpoint, damaged = newest_whole(run, contents=True)
    for folder, error in damaged.items():
        assert checkpoint is not None
        aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
        step = checkpoint.record.step
        print(f"WARNING: {error}. It is now {aside.name}; falling back to step {step}.", file=sys.stderr)
    run.set_aside_scores_after(checkpoint.record.step if checkpoint else 0)
    return checkpoint


def waits(checkpoint: Checkpoint, settings: Evaluation) -> bool:
    """Return whether the recipe chose this checkpoint for an evaluation that is yet to come, which bars pruning."""
    chosen = checkpoint.finished or (settings.every and checkpoint.record.step % settings.every == 0)
    return bool(settings.tasks and chosen) and not _receipt(checkpoint, settings).exists()


def waiting(run: RunDirectory, settings: Evaluation) -> list[Checkpoint]:
    return [each for each in whole_checkpoints(run) if waits(each, settings)] if settings.tasks else []


def mark_evaluated(checkpoint: Checkpoint, settings: Evaluation) -> None:
    _receipt(checkpoint, settings).touch()


def _receipt(checkpoint: Checkpoint, settings: Evaluation) -> Path:
    asked = checkpoint.id + settings.model_dump_json(exclude={"every", *Evaluation.MEANS})
    # After an edit of the tasks' files it waits again, and the scores' own fingerprints say what must be redone.
    files = [
        *map(Path, settings.data.values()),
        *(Path(settings.include_path).rglob("*.yaml") if settings.include_path else ()),
    ]
    asked = checksum(
        (asked + "".join(str(file.stat().st_mtime_ns) for file in sorted(files) if file.exists())).encode()
    )
    return checkpoint.run.scores / checkpoint.folder.name / f".done-{asked}"
