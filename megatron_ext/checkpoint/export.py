"""Exports a checkpoint as a folder that transformers loads as a plain Llama, with the auxiliary heads beside it."""

import json
import math
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from data_pipeline.atomic import new_folder, write_file
from data_pipeline.errors import InputError
from data_pipeline.hugging_face import CONFIG, GENERATION_CONFIG, TOKEN_IDS, TOKENIZER_FILES
from data_pipeline.sentencepiece_models import MODEL_FILE, to_sentencepiece
from data_pipeline.tokenizer import Tokenizer

from ..runs.directory import RunDirectory
from .boxes import TensorFiles, write_tensors
from .hugging_face import to_hugging_face
from .names import ABOUT, HEADS, WEIGHTS_INDEX
from .store import WEIGHT, Checkpoint, DamagedError, FileInfo

FREQUENT = "frequent_tokens.json"  # the ids that drafts can be limited to, the commonest first
FILE_BYTES = 5 * 10**9  # also the most that an export holds in memory


class About(BaseModel):
    """Describes an export. One from before 0.4 does not list its files."""

    checkpoint: str
    step: int
    reverse: bool
    objectives: dict[str, dict[str, Any]]
    untrained_import: bool = False
    files: dict[str, FileInfo] = {}

    @classmethod
    def read(cls, folder: Path) -> "About | None":
        try:
            return cls.model_validate_json((folder / ABOUT).read_bytes()) if (folder / ABOUT).exists() else None
        except ValueError:
            raise DamagedError(f"export {folder} is damaged: {ABOUT} cannot be read; export it again") from None

    def write(self, folder: Path) -> None:
        write_file(folder / ABOUT, self.model_dump_json(indent=2).encode())


def export(checkpoint: Checkpoint, out: Path, dtype: str | None = None, file_bytes: int = FILE_BYTES) -> None:
    if reason := checkpoint.record.run.not_a_llama:
        raise InputError(
            f"{checkpoint.folder} cannot be exported: {reason}. Branch from it with NTP on, and export that"
        )
    checkpoint.verify()
    run, step, tensors = checkpoint.record.run, checkpoint.record.step, checkpoint.tensors()
    dtype = dtype or run.export_dtype
    names = [key.removeprefix(WEIGHT) for key in tensors.tensors if key.startswith(WEIGHT)]
    heads = [name for name in names if name.startswith(tuple(f"objectives.{each}." for each in run.objectives))]
    backbone = [name for name in names if not name.startswith("objectives.")]
    files = tokenizer_files(checkpoint)
    ids = {key: value for key, value in json.loads(files[GENERATION_CONFIG]).items() if key in TOKEN_IDS}
    if ids.get("pad_token_id", 0) >= run.model.vocab_size:  # transformers would make it the embedding's padding row
        del ids["pad_token_id"]
    config = to_hugging_face(run.model) | ids | {"max_position_embeddings": run.seq_len, "torch_dtype": dtype}
    files[CONFIG] = json.dumps(config, indent=2).encode()
    if heads and (frequent := checkpoint.run.tokenizer / FREQUENT).exists():
        files[FREQUENT] = frequent.read_bytes()

    with new_folder(out) as draft:
        _write_backbone(tensors, backbone, draft, getattr(torch, dtype), file_bytes)
        if heads:
            _copy_tensors(tensors, heads, draft / HEADS, torch.float32)
        for name, content in files.items():
            write_file(draft / name, content)
        ours = Tokenizer.from_saved(draft)
        if model_file := to_sentencepiece(ours.backend, ours.bos, ours.eos):
            write_file(draft / MODEL_FILE, model_file)
        listed = {path.name: FileInfo.of(path) for path in sorted(draft.iterdir())}
        about = About(checkpoint=checkpoint.id, step=step, reverse=run.reverse, objectives=run.objectives, files=listed)
        about.untrained_import = bool(
            run.experiment["model.init_from"] and (run.experiment["model.frozen"] or not step)
        )
        about.write(draft)


def check_export(folder: Path, contents: bool = True) -> About | None:
    """Refuse an export of ours whose files are not as we wrote them. Return None for any other folder."""
    about = About.read(folder)
    for name, info in about.files.items() if about else ():
        if not info.describes(folder / name, contents):
            raise DamagedError(
                f"export {folder} is damaged: {name} is missing or has changed; export it again or, if you changed it "
                f"on purpose, remove its entry from {ABOUT}"
            )
    return about


def is_exported(checkpoint: Checkpoint, contents: bool = False) -> bool:
    """Return whether the run's `hf` folder holds this checkpoint: by its files' sizes, or by their `contents`."""
    try:
        about = check_export(checkpoint.run.export, contents)
    except DamagedError:
        return False
    return about is not None and about.checkpoint == checkpoint.id and bool(about.files or not contents)


def lacks_export(checkpoint: Checkpoint) -> bool:
    """Say whether the run should have an export of this checkpoint, and has none."""
    return not (checkpoint.record.run.not_a_llama or is_exported(checkpoint))


def export_run(run: RunDirectory) -> bool:
    """Bring the run's `hf` folder to its latest checkpoint, and return whether anything had to be written."""
    checkpoint, out = Checkpoint.latest(run.path), run.export
    if checkpoint.record.run.not_a_llama or is_exported(checkpoint, contents=True):
        return False
    out.mkdir(exist_ok=True)
    shutil.rmtree(draft := out / ".draft-export", ignore_errors=True)
    export(checkpoint, draft)
    _replace_ours(out, draft)
    return True


def _replace_ours(out: Path, draft: Path) -> None:
    """Move the draft's files in. The user's own files stay, and one that is in the way is kept under another name."""
    new = About.read(draft)
    assert new is not None
    try:
        about = About.read(out)
    except DamagedError:
        about = None
    old = about.files if about else {}
    if about and not old:  # before 0.4 nothing was listed, but that file was written last
        paths = [*out.glob("model*.safetensors"), *(out / name for name in new.files if (out / name).exists())]
        written = (out / ABOUT).stat().st_mtime_ns
        old = {path.name: FileInfo.of(path) for path in paths if path.stat().st_mtime_ns <= written}
    # The config goes first and comes last, so that a kill leaves nothing that loads.
    for name in sorted({*old, *new.files}, key=lambda name: name != CONFIG):
        if (path := out / name).exists():
            if any(each[name].describes(path) for each in (old, new.files) if name in each):
                path.unlink()
            else:
                kept = path.rename(path.with_name(f"{name}.before-{time.time_ns()}"))
                print(f"WARNING: {path} was not as this export has it, and is now {kept.name}", file=sys.stderr)
    for name in sorted([ABOUT, *new.files], key=lambda name: (name == CONFIG, name != ABOUT)):
        (draft / name).replace(out / name)
    draft.rmdir()


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the tokenizer and the generation settings that a checkpoint's export has."""
    names, run = (*TOKENIZER_FILES, GENERATION_CONFIG), checkpoint.record.run
    files = {name: (checkpoint.folder / name).read_bytes() for name in names if name in checkpoint.record.files}
    if GENERATION_CONFIG in files:
        return files
    tokenizer = tokenizer_of(checkpoint)
    ids = json.dumps({"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}, indent=2)
    return (files or tokenizer.files(run.adds_bos)) | {GENERATION_CONFIG: ids.encode()}


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    """Return the tokenizer that a checkpoint holds or, if it is from before 0.4, its run's."""
    if TOKENIZER_FILES[0] in checkpoint.record.files:
        return Tokenizer.from_saved(checkpoint.folder)
    folder = checkpoint.run.tokenizer
    if not all((folder / name).is_file() for name in TOKENIZER_FILES):
        raise InputError(f"{folder} is missing; export a checkpoint from inside its run directory")
    tokenizer = Tokenizer.from_saved(folder)
    if tokenizer.vocabulary_hash != checkpoint.record.run.tokenizer:
        raise InputError(f"{folder} is not the tokenizer that {checkpoint.folder} was trained with")
    return tokenizer


def _write_backbone(tensors: TensorFiles, names: list[str], folder: Path, dtype: torch.dtype, file_bytes: int) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    sizes = {name: math.prod(tensors.tensors[WEIGHT + name].shape) * dtype.itemsize for name in names}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=file_bytes
    )
    for file, group in split.filename_to_tensors.items():
        _copy_tensors(tensors, group, folder / file, dtype)
    # Even for one file: a loader that finds no index may take every safetensors file, the heads too.
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _copy_tensors(tensors: TensorFiles, names: list[str], path: Path, dtype: torch.dtype) -> None:
    write_tensors({name: tensors.read(WEIGHT + name, dtype) for name in names}, path, metadata={"format": "pt"})
