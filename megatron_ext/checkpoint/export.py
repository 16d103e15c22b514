"""Exports a checkpoint as a folder that transformers loads as a plain Llama, with the auxiliary heads beside it."""

import json
import math
import shutil
from pathlib import Path

import torch

from data_pipeline.atomic import new_folder
from data_pipeline.errors import InputError
from data_pipeline.tokenizer import FILES, Tokenizer

from ..runs.directory import RunDirectory
from .boxes import TensorFiles, write_tensors
from .hugging_face import WEIGHTS_INDEX, to_hugging_face
from .store import WEIGHT, Checkpoint

HEADS = "heads.safetensors"
ABOUT = "foresight.json"
FREQUENT = "frequent_tokens.json"  # the ids that drafts can be limited to, the commonest first
FILE_BYTES = 5 * 10**9  # also the most that an export holds in memory


def export(checkpoint: Checkpoint, out: Path, dtype: str | None = None, file_bytes: int = FILE_BYTES) -> None:
    run, step, tensors = checkpoint.record.run, checkpoint.record.step, checkpoint.tensors()
    dtype = dtype or run.export_dtype
    tokenizer = tokenizer_of(checkpoint)
    names = [key.removeprefix(WEIGHT) for key in tensors.tensors if key.startswith(WEIGHT)]
    heads = [name for name in names if name.startswith("objectives.")]
    backbone = [name for name in names if name not in heads]
    special = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    config = to_hugging_face(run.model) | special | {"max_position_embeddings": run.seq_len, "torch_dtype": dtype}
    about = {"checkpoint": checkpoint.id, "step": step, "reverse": run.reverse, "objectives": run.objectives}

    with new_folder(out) as draft:
        _write_backbone(tensors, backbone, draft, getattr(torch, dtype), file_bytes)
        if heads:
            _copy_tensors(tensors, heads, draft / HEADS, torch.float32)
            if (frequent := checkpoint.run.tokenizer / FREQUENT).exists():
                shutil.copyfile(frequent, draft / FREQUENT)
        tokenizer.save(draft, run.adds_bos)
        for name, content in (("config.json", config), ("generation_config.json", special), (ABOUT, about)):
            (draft / name).write_text(json.dumps(content, indent=2))


def is_exported(checkpoint: Checkpoint) -> bool:
    """Return whether the run's `hf` folder holds this checkpoint."""
    about = checkpoint.run.export / ABOUT
    return about.is_file() and json.loads(about.read_bytes())["checkpoint"] == checkpoint.id


def export_run(run: RunDirectory) -> Checkpoint:
    """Export the run's latest checkpoint to its `hf` folder. An older export is removed only after that succeeds."""
    checkpoint, out = Checkpoint.latest(run.path), run.export
    if is_exported(checkpoint):
        return checkpoint
    new, old = out.with_name(f".{out.name}.new"), out.with_name(f".{out.name}.old")
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    export(checkpoint, new)
    if out.exists():
        out.rename(old)
    new.rename(out)
    shutil.rmtree(old, ignore_errors=True)
    return checkpoint


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    folder = checkpoint.run.tokenizer
    if not all((folder / name).is_file() for name in FILES):
        raise InputError(f"{folder} is missing; export a checkpoint from inside its run directory")
    tokenizer = Tokenizer.from_saved(folder)
    if tokenizer.fingerprint != checkpoint.record.run.tokenizer:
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
