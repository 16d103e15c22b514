"""Turns any sentencepiece model into a `tokenizers` one."""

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
    """Return the tokenizer, BOS and EOS. Pieces get spaces for U+2581, so that one in the text survives, as bytes."""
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
