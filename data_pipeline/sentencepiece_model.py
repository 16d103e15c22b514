"""Training a lossless sentencepiece model, and turning any sentencepiece model into our `Tokenizer`."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from .atomic import new_folder
from .errors import InputError
from .processes import cores
from .sources import Unit
from .tokenizer import Tokenizer

MODEL_FILE = "tokenizer.model"
SAMPLE_CHARACTERS = 200_000_000
SENTENCE = 1000  # characters; the trainer skips long sentences, so documents are cut up for it
RESERVED = 259  # 256 bytes, and unknown, BOS and EOS
Piece = ModelProto.SentencePiece


def train_tokenizer(units: Sequence[Unit], vocab_size: int, out: Path, sample: int = SAMPLE_CHARACTERS) -> Tokenizer:
    """Train BPE on about `sample` characters, shared evenly among the units, and save it to `out`."""
    if vocab_size <= RESERVED:
        raise InputError(f"a vocabulary of {vocab_size} is too small: bytes and special tokens alone take {RESERVED}")
    with new_folder(out) as draft:
        # Read first: sentencepiece would swallow the reader's errors.
        sentences = [sentence for unit in units for sentence in _sentences(unit, sample // len(units))]
        if not sentences:
            raise InputError("the sources hold no text")
        (draft / MODEL_FILE).write_bytes(_train(sentences, vocab_size))
        tokenizer = convert(draft / MODEL_FILE)
        tokenizer.save(draft)
    return tokenizer


def _sentences(unit: Unit, budget: int) -> Iterator[str]:
    for text in unit.documents():
        for start in range(0, min(len(text), budget), SENTENCE):
            yield text[start : start + SENTENCE]
        budget -= len(text)
        if budget <= 0:
            return


def _train(sentences: list[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            byte_fallback=True,
            split_digits=True,
            max_sentence_length=4 * SENTENCE,
            num_threads=cores(),
            minloglevel=2,
        )
    except RuntimeError as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            raise InputError(
                f"a vocabulary of {vocab_size} is too large for this text; use {most[1]} or less"
            ) from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(
                f"a vocabulary of {vocab_size} is too small for this text; use {least[1]} or more"
            ) from None
        raise InputError(f"sentencepiece cannot train on this text: {error}") from None
    return model.getvalue()


def convert(path: Path) -> Tokenizer:
    """Pieces get real spaces in place of sentencepiece's U+2581, so that a U+2581 in the text survives, as bytes."""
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
    unprefix = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *unprefix])
    backend.add_special_tokens(
        [t for t, kind in zip(texts, kinds, strict=True) if kind in (Piece.CONTROL, Piece.UNKNOWN)]
    )
    backend.add_tokens(symbols)
    return Tokenizer(backend, spec.bos_id if spec.bos_id >= 0 else spec.eos_id, spec.eos_id)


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
