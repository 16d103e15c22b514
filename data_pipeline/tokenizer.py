"""Converts every kind of tokenizer to one `tokenizer.json`. That file both packs the data and goes into the export,
so that training and inference cannot disagree about an id."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from .errors import InputError
from .manifest import TokenizerInfo

FILES = ("tokenizer.json", "tokenizer_config.json")
PROBE = "  def f():\r\n\treturn 'ﬁ É e\u0301 \u212b'  # 日本語 🙂 \n\n"
MODEL_FILE = "tokenizer.model"
Piece = ModelProto.SentencePiece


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
    def fingerprint(self) -> str:
        """Return a hash that is equal for two tokenizers whose ids mean the same, however their files are written."""
        meaning = [sorted(self.backend.get_vocab().items()), self.bos, self.eos]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]

    @property
    def lossless(self) -> bool:
        return self.decode(self.encode([PROBE])[0]) == PROBE

    def info(self, name: str) -> TokenizerInfo:
        return TokenizerInfo(
            name=name, fingerprint=self.fingerprint, vocab_size=self.vocab_size, bos=self.bos, eos=self.eos
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, without BOS or EOS."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def files(self, adds_bos: bool = True) -> dict[str, bytes]:
        """Return the files that `AutoTokenizer` loads, by name."""
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.backend.id_to_token(self.bos),
            "eos_token": self.backend.id_to_token(self.eos),
            "add_bos_token": adds_bos,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        backend = self.backend.to_str()
        if not adds_bos:
            backend = json.dumps(json.loads(backend) | {"post_processor": None})
        return dict(zip(FILES, (backend.encode(), json.dumps(config, indent=2).encode()), strict=True))

    def save(self, folder: Path, adds_bos: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files(adds_bos).items():
            (folder / name).write_bytes(content)

    @classmethod
    def from_saved(cls, folder: Path) -> "Tokenizer":
        try:
            backend = tokenizers.Tokenizer.from_file(str(folder / FILES[0]))
        except Exception as error:  # it raises no narrower kind
            raise InputError(f"tokenizer {folder}: {FILES[0]} cannot be read ({error}); copy it again") from None
        config = json.loads((folder / FILES[1]).read_bytes())
        return cls(backend, backend.token_to_id(config["bos_token"]), backend.token_to_id(config["eos_token"]))


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer from a folder, a sentencepiece model file, or a name on the Hugging Face hub."""
    path = Path(name).expanduser()
    if path.is_file() and path.name == FILES[0]:
        path = path.parent
    if path.is_file():
        return Tokenizer(*convert(path))
    if (path / MODEL_FILE).is_file() and not (path / FILES[0]).is_file():
        return Tokenizer(*convert(path / MODEL_FILE))
    if (path / FILES[0]).is_file() and not any((path / name).is_file() for name in (FILES[1], "config.json")):
        raise InputError(
            f"tokenizer {name}: {FILES[1]}, which names BOS and EOS, is missing; copy it beside {FILES[0]}"
        )
    if all((path / file).is_file() for file in FILES):
        config = json.loads((path / FILES[1]).read_bytes())
        plain = all(isinstance(config.get(key), str) for key in ("bos_token", "eos_token"))
        if plain and config.get("tokenizer_class") == "PreTrainedTokenizerFast":
            return Tokenizer.from_saved(path)  # spares the seconds that importing transformers takes
    if not path.exists() and (name.startswith(("/", ".", "~")) or len(path.parts) > 2):
        raise InputError(f"tokenizer {name}: no such file or folder; make one with `foresight data tokenizer`")
    return _load_with_transformers(str(path) if path.exists() else name)


def _load_with_transformers(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers raises a dozen kinds for a folder or name that is no tokenizer
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"tokenizer {name} is neither a tokenizer's folder nor a readable hub name: {cause}") from None
    if not loaded.is_fast:
        raise InputError(f"tokenizer {name} has no tokenizer.json form; name its sentencepiece model file instead")
    if loaded.eos_token_id is None:
        raise InputError(f"tokenizer {name} has no EOS token to end documents with; choose another")
    bos = loaded.eos_token_id if loaded.bos_token_id is None else loaded.bos_token_id
    return Tokenizer(loaded.backend_tokenizer, bos, loaded.eos_token_id)


def convert(path: Path) -> tuple[tokenizers.Tokenizer, int, int]:
    """Turn any sentencepiece model into a `tokenizers` one, and return it with its BOS and EOS.
    Pieces get spaces for U+2581, so that one in the text survives, as bytes."""
    proto = ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        raise InputError(f"tokenizer {path} is not a sentencepiece model; name a tokenizer's folder instead") from None
    spec = proto.trainer_spec
    if spec.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise InputError(f"tokenizer {path}: only BPE and unigram models with spaces as prefixes are supported")
    if not 0 <= spec.eos_id < len(proto.pieces):
        raise InputError(f"tokenizer {path} has no EOS token to end documents with; choose another")

    texts = [piece.piece.replace("\u2581", " ") for piece in proto.pieces]
    kinds = [piece.type for piece in proto.pieces]
    backend = tokenizers.Tokenizer(_model(proto, texts))
    symbols = [text for text, kind in zip(texts, kinds, strict=True) if kind == Piece.USER_DEFINED]
    backend.normalizer = _normalizer(proto.normalizer_spec, symbols)
    if not any(re.search("[^ ] ", text) for text in texts):
        # No piece runs from a word into a space, so cutting there changes no id, and words can be cached.
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(" *[^ ]+"), "isolated")
    strip_prefix = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *strip_prefix])
    special = [text for text, kind in zip(texts, kinds, strict=True) if kind in (Piece.CONTROL, Piece.UNKNOWN)]
    backend.add_special_tokens(special)
    backend.add_tokens(symbols)
    return backend, spec.bos_id if spec.bos_id >= 0 else spec.eos_id, spec.eos_id


def _model(proto: Any, texts: list[str]) -> models.Model:
    spec = proto.trainer_spec
    scores = {text: piece.score for text, piece in zip(texts, proto.pieces, strict=True) if piece.type == Piece.NORMAL}
    if spec.model_type == TrainerSpec.UNIGRAM:
        lowest = min(scores.values())
        return models.Unigram([(text, scores.get(text, lowest)) for text in texts], spec.unk_id, spec.byte_fallback)
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    vocabulary = {text: index for index, text in enumerate(texts)}
    return models.BPE(vocabulary, merges, unk_token=texts[spec.unk_id], fuse_unk=True, byte_fallback=spec.byte_fallback)


def _normalizer(spec: Any, symbols: list[str]) -> normalizers.Normalizer | None:
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        if symbols:  # `tokenizers` normalises these too before it looks for them, and they must get no prefix
            steps.append(normalizers.Replace(Regex(rf"\A (?=(?:{'|'.join(map(re.escape, symbols))})\z)"), ""))
    return normalizers.Sequence(steps) if steps else None
