"""Opens trained models: a Hugging Face Llama for `model.init_from`, and a teacher."""

import json
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
from safetensors import SafetensorError

from data_pipeline.errors import InputError, about
from data_pipeline.load.dataset import Dataset
from data_pipeline.tokenizer import load_tokenizer

from ..model.llama import Llama
from ..model.teacher import Teacher
from ..parallel.layers import placements
from ..parallel.tensor import TensorGroup
from .boxes import TensorFiles
from .hugging_face import WEIGHTS, WEIGHTS_INDEX, locate, read_config, read_fields
from .store import WEIGHT, Checkpoint, load_weights


@dataclass(frozen=True)
class Imported:
    folder: Path
    vocab_size: int
    context: int
    dtype: str
    adds_bos: bool


@about("model.init_from")
def check_import(source: str, dataset: Dataset) -> Imported:
    folder = locate(source, "config.json", "model*.safetensors", WEIGHTS_INDEX, "tokenizer*", "special_tokens_map.json")
    config, tokenizer = read_config(str(folder)), dataset.manifest.tokenizer
    too_large, has_tokenizer = tokenizer.vocab_size > config.vocab_size, any(folder.glob("tokenizer.*"))
    if too_large or (has_tokenizer and load_tokenizer(str(folder)).fingerprint != tokenizer.fingerprint):
        raise InputError(
            f"dataset {dataset.location} was made with another tokenizer than {source} has; "
            f"prepare it with --tokenizer {source}"
        )
    weights = open_weights(folder)
    with torch.device("meta"):
        for place in placements(Llama(config, TensorGroup()), "model"):
            weights.require(place.name, place.full_shape)
    if not config.tie_embeddings:
        weights.require("lm_head.weight", (config.vocab_size, config.dim))
    dtype = str(weights.dtype("model.embed_tokens.weight")).removeprefix("torch.")
    file = folder / "tokenizer.json"
    adds_bos = not file.exists() or bool(tokenizers.Tokenizer.from_file(str(file)).encode("").ids)
    context = read_fields(str(folder)).get("max_position_embeddings", 0)
    return Imported(folder, config.vocab_size, context, dtype, adds_bos)


def open_weights(folder: Path) -> TensorFiles:
    try:
        if (folder / WEIGHTS).exists():
            return TensorFiles.whole(folder, [WEIGHTS])
        weight_map = json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"]
        return TensorFiles.whole(folder, sorted(set(weight_map.values())))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder} has no whole set of safetensors weights ({error})") from None


def load_teacher(checkpoint: Checkpoint, layer: int | None, device: torch.device, dtype: torch.dtype) -> Teacher:
    """Load a whole teacher onto one device."""
    with device:
        teacher = Teacher(checkpoint.record.run.model, TensorGroup(), layer)
    load_weights(teacher.model.to(dtype), checkpoint.tensors(), f"{WEIGHT}model")
    return teacher
