"""`model.init_from`: a Hugging Face Llama, checked against the data before any rank starts."""

from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch

from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError, about
from data_pipeline.tokenizer import load_tokenizer

from ..checkpoint.hugging_face import WEIGHTS_INDEX, locate, open_weights, read_config, read_fields
from ..model.llama import Llama
from ..parallel.layers import placements
from ..parallel.tensor import TensorGroup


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
    has_tokenizer = any(folder.glob("tokenizer.*"))
    if tokenizer.vocab_size > config.vocab_size or (
        has_tokenizer and load_tokenizer(str(folder)).fingerprint != tokenizer.fingerprint
    ):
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
