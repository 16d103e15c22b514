"""Converts every kind of tokenizer to one `tokenizer.json`. That file both packs the data and goes into the export,
so that training and inference cannot disagree about an id."""

import hashlib
import json
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from .errors import InputError
from .hugging_face import TOKENIZER_FILES, ModelFolder, saved_tokenizer
from .manifest import TOKENIZER, TokenizerInfo
from .sentencepiece_models import MODEL_FILE, convert

PROBE = "  def f():\r\n\treturn 'ﬁ É e\u0301 \u212b'  # 日本語 🙂 \n\n"


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    bos: int
    eos: int

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        if plain := [added[each].content for each in (self.bos, self.eos) if each in added and not added[each].special]:
            self.backend.add_special_tokens(plain)
        self.backend.encode_special_tokens = True  # text that spells a special token stays text
        if isinstance(self.backend.model, tokenizers.models.Unigram):
            self._split_special_token_text()
        bos = self.backend.id_to_token(self.bos)
        self.backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="BOS $A", pair="BOS $A BOS $B", special_tokens=[{"id": "BOS", "ids": [self.bos], "tokens": [bos]}]
        )

    def _split_special_token_text(self) -> None:
        """Split special-token text after its first character, or a unigram model would match "</s>" as that token."""
        special = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]
        cuts = [f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in sorted(special)]
        pattern = "|".join([*cuts, "<(?=0x[0-9A-F]{2}>)"])
        if json.dumps(pattern, ensure_ascii=False) not in self.backend.to_str():
            split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "merged_with_previous")
            before = [self.backend.pre_tokenizer] if self.backend.pre_tokenizer is not None else []
            self.backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([*before, split])

    @property
    def vocab_size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @property
    def vocabulary_hash(self) -> str:
        """Return a hash of what the ids mean. Datasets and checkpoints store it: no library's release alters it."""
        return _hash([sorted(self.backend.get_vocab().items()), self.bos, self.eos])

    @property
    def fingerprint(self) -> str:
        """Return a hash that is equal for two tokenizers that give the same ids, however their files are written."""
        fields = json.loads(self.backend.to_str())
        matched = sorted((each for each in fields["added_tokens"] if not each["special"]), key=lambda each: each["id"])
        rules = [_steps(fields["normalizer"]), _steps(fields["pre_tokenizer"]), _given(fields["model"]), matched]
        return _hash([self.vocabulary_hash, rules])

    @cached_property
    def lossless(self) -> bool:
        """Say whether every text is sure to come back as it was. If not, only decoding it can tell."""
        fields, vocabulary = json.loads(self.backend.to_str()), self.backend.get_vocab()
        steps = _steps(fields["pre_tokenizer"])
        kinds = {step["type"] for step in steps}
        only_splits = kinds <= {"ByteLevel", "Digits", "Split"} and all(
            each.get("behavior") != "Removed" for each in steps
        )
        alphabet = ByteLevel.alphabet() if "ByteLevel" in kinds else [f"<0x{byte:02X}>" for byte in range(256)]
        has_bytes = ("ByteLevel" in kinds or fields["model"].get("byte_fallback")) and vocabulary.keys() >= set(
            alphabet
        )
        strips = any(each["lstrip"] or each["rstrip"] for each in fields["added_tokens"] if not each["special"])
        plain = only_splits and has_bytes and not (fields["normalizer"] or strips)
        return bool(plain) and not self.altered([PROBE, "a"], self.encode([PROBE, "a"]))

    def altered(self, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> int:
        """Return how many of the texts do not come back from their ids."""
        return sum(map(operator.ne, texts, self.backend.decode_batch(ids, skip_special_tokens=False)))

    def info(self, name: str) -> TokenizerInfo:
        return TokenizerInfo(
            name=name, fingerprint=self.vocabulary_hash, vocab_size=self.vocab_size, bos=self.bos, eos=self.eos
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, without BOS or EOS."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def files(self, adds_bos: bool = True) -> dict[str, bytes]:
        """Return the files that `AutoTokenizer` loads, by name."""
        names = {"bos_token": self.backend.id_to_token(self.bos), "eos_token": self.backend.id_to_token(self.eos)}
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        if not adds_bos:
            backend.post_processor = None
        return saved_tokenizer(backend, names | {"split_special_tokens": True})

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    @classmethod
    def from_saved(cls, folder: Path) -> "Tokenizer":
        """Load a Hugging Face tokenizer, which has its EOS for a BOS if it lacks one."""
        backend, config = ModelFolder(folder).tokenizer()
        if "eos_token" not in config:
            raise InputError(f"tokenizer {folder} has no EOS token to end documents with; choose another")
        eos = backend.token_to_id(config["eos_token"])
        return cls(backend, backend.token_to_id(config["bos_token"]) if "bos_token" in config else eos, eos)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that are off, which files spell in several ways, and the one that moves only offsets."""
    return {key: value for key, value in fields.items() if value and key != "trim_offsets"}


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normaliser or a pre-tokenizer into its steps."""
    if component and component["type"] == "Sequence":
        return [
            step for each in component.get("normalizers") or component.get("pretokenizers", []) for step in _steps(each)
        ]
    return [_given(component)] if component else []


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer from a folder, a run, a sentencepiece model file, or a name on the Hugging Face hub."""
    return Tokenizer(*convert(path)) if (path := locate_tokenizer(name)).is_file() else Tokenizer.from_saved(path)


def locate_tokenizer(name: str) -> Path:
    """Return its folder in Hugging Face's format, or else its sentencepiece model file."""
    path, (backend_file, config_file) = Path(name).expanduser(), TOKENIZER_FILES
    if path.is_file() and path.name != backend_file:
        return path
    # A run's export also has its chat template, and a checkpoint from before 0.4 leaves the tokenizer to its run.
    inside = [path / "hf", path / TOKENIZER, *[path.parent.parent / TOKENIZER] * (path / "checkpoint.json").exists()]
    if not (path / backend_file).exists():
        path = next((each for each in inside if (each / backend_file).exists()), path)
    if not path.exists() and (name.startswith(("/", ".", "~")) or len(path.parts) > 2):
        raise InputError(f"tokenizer {name}: no such file or folder; make one with `foresight data tokenizer`")
    path = path.parent if path.is_file() else path if path.is_dir() else ModelFolder.locate(name).path
    if (path / MODEL_FILE).is_file() and not (path / backend_file).is_file():
        return path / MODEL_FILE
    if (path / backend_file).is_file() and not any((path / each).is_file() for each in (config_file, "config.json")):
        raise InputError(
            f"tokenizer {name}: {config_file}, which names BOS and EOS, is missing; copy it beside {backend_file}"
        )
    return path
