"""Opens trained models: a run, a checkpoint or a Hugging Face Llama for `model.init_from`, and a teacher."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors import SafetensorError

from data_pipeline.errors import InputError, about
from data_pipeline.hugging_face import GENERATION_CONFIG, TOKENIZER_FILES, ModelFolder, saved_tokenizer
from data_pipeline.load.dataset import Dataset
from data_pipeline.manifest import checksum, file_checksum
from data_pipeline.sentencepiece_models import MODEL_FILE
from data_pipeline.tokenizer import Tokenizer, load_tokenizer, locate_tokenizer

from ..config.model import LlamaConfig
from ..config.recipe import Recipe, resolved
from ..model.llama import Llama
from ..model.streams import EncoderModel
from ..objectives.chosen import teacher_stream
from ..parallel.layers import placements
from ..parallel.tensor import TensorGroup
from .boxes import TensorFiles
from .export import About, check_export
from .hugging_face import read_config
from .names import HEADS, WEIGHTS, WEIGHTS_INDEX
from .store import WEIGHT, Checkpoint, load_weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Pretrained:
    """A model to start from: one of our checkpoints, or a folder in Hugging Face's format."""

    folder: Path
    checkpoint: Checkpoint | None = None

    @classmethod
    def locate(cls, source: str, weights: bool = False) -> "Pretrained":
        path = Path(source).expanduser()
        if not path.exists() and (source.startswith(("/", ".", "~")) or len(path.parts) > 2):
            raise InputError(f"{source}: there is no such folder")
        if not Checkpoint.is_named_by(path):
            return cls(ModelFolder.locate(source, weights).path)
        checkpoint = Checkpoint.latest(path)
        if not (checkpoint.finished or checkpoint.folder == path):
            raise InputError(f"{source} has not finished training; wait, or name one of its checkpoints")
        return cls(checkpoint.folder, checkpoint)

    @property
    def prefix(self) -> str:
        """Return what its tensors' names begin with."""
        return WEIGHT if self.checkpoint else ""

    @property
    def objectives(self) -> dict[str, dict[str, Any]]:
        described = self.checkpoint.record.run if self.checkpoint else About.read(self.folder)
        return described.objectives if described else {}

    @property
    def tokenizer_folder(self) -> Path:
        return locate_tokenizer(str(self.folder)) if self.checkpoint else self.folder

    def config(self) -> LlamaConfig:
        return self.checkpoint.record.run.model if self.checkpoint else read_config(ModelFolder(self.folder))

    def weights(self) -> TensorFiles:
        return self.checkpoint.tensors() if self.checkpoint else open_weights(self.folder)

    def heads(self) -> TensorFiles | None:
        if self.checkpoint:
            return self.checkpoint.tensors()
        return TensorFiles.whole(self.folder, [HEADS]) if self.objectives and (self.folder / HEADS).exists() else None


@dataclass(frozen=True)
class Imported:
    source: Pretrained
    vocab_size: int
    context: int
    dtype: str
    weights: str | None  # their checksum, if they are local; a hub model's may be updated under a running job

    def tokenizer_files(self, ours: Tokenizer, trained: bool) -> dict[str, bytes]:
        """Return the source's tokenizer and generation settings. A `trained` backbone has learnt to expect BOS."""
        source = ModelFolder(self.source.tokenizer_folder)
        if not source.has_tokenizer:
            return ours.files()
        backend, config = inference_tokenizer(source)
        if trained:
            backend, config["bos_token"] = ours.backend, ours.backend.id_to_token(ours.bos)
            config["split_special_tokens"] = not config.get("chat_template")  # a template spells special tokens
        generation = source.generation()
        ends = generation.setdefault("eos_token_id", ours.eos)
        if trained and ours.eos not in (ends := ends if isinstance(ends, list) else [ends]):
            generation["eos_token_id"] = [*ends, ours.eos]
        return saved_tokenizer(backend, config) | {GENERATION_CONFIG: json.dumps(generation, indent=2).encode()}


def inference_tokenizer(folder: ModelFolder) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Return a model's tokenizer and its settings. A lone sentencepiece model is read as `data prepare` reads it."""
    if (folder.path / TOKENIZER_FILES[0]).exists() or not (folder.path / MODEL_FILE).exists():
        return folder.tokenizer()
    converted, given = load_tokenizer(str(folder.path)), folder.read(TOKENIZER_FILES[1])
    config = json.loads(converted.files()[TOKENIZER_FILES[1]])
    if template := given.get("chat_template"):
        config |= {"chat_template": template, "split_special_tokens": False}
    converted.backend.encode_special_tokens = config["split_special_tokens"]
    return converted.backend, config


def stand_in(source: str, *runs: str | None) -> str | None:
    """Name a checkpoint of one of `runs` that began from a local `source` which is gone, to take its place."""
    for run in () if Path(source).expanduser().exists() else filter(None, runs):
        with suppress(InputError):
            checkpoint = Checkpoint.latest(Path(run).expanduser())
            if checkpoint.record.run.experiment["model.init_from"] == str(resolved(source)):
                return str(checkpoint.folder)
    return None


def origin_of(recipe: Recipe) -> str | None:
    """Name the model that a run starts from: its `model.init_from`, or that one's stand-in."""
    source = recipe.model.init_from
    return source and (stand_in(source, recipe.run_dir, recipe.branch_from) or source)


@about("model.init_from")
def check_import(source: str, dataset: Dataset) -> Imported:
    model, ours = Pretrained.locate(source, weights=True), dataset.tokenizer()
    folder, config = ModelFolder(model.tokenizer_folder), model.config()
    if folder.has_tokenizer and load_tokenizer(str(folder.path)).fingerprint != ours.fingerprint:
        raise InputError(
            f"dataset {dataset.location} was made with another tokenizer than {source} has; "
            f"prepare it with --tokenizer {source}"
        )
    # No document holds a special token but BOS and EOS, so a pad token may lie past the embedding.
    special = {number for number, token in ours.backend.get_added_tokens_decoder().items() if token.special}
    if set(range(config.vocab_size, ours.vocab_size)) - (special - {ours.bos, ours.eos}):
        raise InputError(
            f"the tokenizer of {dataset.location} has {ours.vocab_size:,} tokens, and the embedding of {source} only "
            f"{config.vocab_size:,}; use a tokenizer that fits, or resize the embedding"
        )
    if checkpoint := model.checkpoint:
        checkpoint.verify()
        run = checkpoint.record.run
        return Imported(model, config.vocab_size, run.seq_len, run.export_dtype, checkpoint.id)
    check_export(folder.path)
    weights = whole_llama(folder.path, config)
    files = sorted({box.file for tensor in weights.tensors.values() for box in tensor.boxes})
    local = Path(source).is_dir()
    content = checksum("".join(file_checksum(folder.path / file) for file in files).encode()) if local else None
    dtype = str(weights.dtype(EMBEDDING)).removeprefix("torch.")
    return Imported(model, config.vocab_size, folder.config().get("max_position_embeddings", 0), dtype, content)


def whole_llama(folder: Path, config: LlamaConfig) -> TensorFiles:
    """Open a Llama's weights, and check that they are all that it needs and nothing that it would ignore."""
    weights = open_weights(folder)
    with torch.device("meta"):
        shapes = {place.name: place.full_shape for place in placements(Llama(config, TensorGroup()), "model")}
    if not config.tie_embeddings or HEAD in weights.tensors:
        shapes[HEAD] = shapes[EMBEDDING]
    for name, shape in shapes.items():
        weights.require(name, shape)
    if unused := [name for name in weights.tensors if name not in shapes and not name.endswith("inv_freq")]:
        raise InputError(f"{folder} holds {unused[0]}, which a plain Llama lacks")
    if config.tie_embeddings and HEAD in shapes and not weights.read(HEAD).equal(weights.read(EMBEDDING)):
        raise InputError(f"{folder} has a head of its own, but its config ties it; set tie_word_embeddings to false")
    return weights


def open_weights(folder: Path) -> TensorFiles:
    try:
        if (folder / WEIGHTS).exists():
            return TensorFiles.whole(folder, [WEIGHTS])
        weight_map = json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"]
        return TensorFiles.whole(folder, sorted(set(weight_map.values())))
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} has no whole set of safetensors weights ({error})") from None


def load_teacher(checkpoint: Checkpoint, layer: int | None, device: torch.device, dtype: torch.dtype) -> EncoderModel:
    """Load a whole teacher onto one device."""
    with device:
        teacher = EncoderModel(teacher_stream(checkpoint.record.run.model, layer), TensorGroup())
    load_weights(teacher.to(dtype), checkpoint.tensors(), f"{WEIGHT}model")
    return teacher
