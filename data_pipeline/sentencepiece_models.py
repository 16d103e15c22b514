"""Converts tokenizers from and to sentencepiece's format."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from .errors import InputError

MODEL_FILE = "tokenizer.model"
Piece = ModelProto.SentencePiece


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


def adds_prefix_space(backend: tokenizers.Tokenizer) -> bool:
    """Say whether the tokenizer puts a space before a text."""
    text = backend.normalizer.normalize_str("a") if backend.normalizer else "a"
    return len(backend.pre_tokenizer.pre_tokenize_str(text)[0][0] if backend.pre_tokenizer else text) > 1


def to_sentencepiece(backend: tokenizers.Tokenizer, bos: int, eos: int) -> bytes | None:
    """Return the model file of a BPE tokenizer with byte fallback. llama.cpp takes the order of merges only from it."""
    model, added = json.loads(backend.to_str())["model"], backend.get_added_tokens_decoder()
    if not (model["type"] == "BPE" and model["byte_fallback"] and model["unk_token"]):
        return None
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    proto, unknown = ModelProto(), backend.token_to_id(model["unk_token"])
    for number in range(backend.get_vocab_size()):
        text = backend.id_to_token(number)
        kind = Piece.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else Piece.NORMAL
        if number in added:
            kind = Piece.CONTROL if added[number].special else Piece.USER_DEFINED
        score = -ranks.get(text, len(model["merges"]))
        proto.pieces.add(
            piece=text.replace(" ", "\u2581"), score=score, type=Piece.UNKNOWN if number == unknown else kind
        )
    proto.trainer_spec.MergeFrom(
        TrainerSpec(model_type=TrainerSpec.BPE, byte_fallback=True, unk_id=unknown, bos_id=bos, eos_id=eos)
    )
    proto.normalizer_spec.add_dummy_prefix = adds_prefix_space(backend)
    proto.normalizer_spec.remove_extra_whitespaces = False
    return bytes(proto.SerializeToString())
