"""Trains a lossless sentencepiece tokenizer."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import sentencepiece

from ..atomic import new_folder
from ..errors import InputError
from ..processes import cores
from ..sentencepiece_models import MODEL_FILE, convert
from ..tokenizer import Tokenizer
from .formats import mended
from .sources import Unit

SAMPLE_CHARACTERS = 200_000_000
SENTENCE = 1000  # characters; the trainer skips long sentences, so documents are cut up for it
RESERVED = 259  # 256 bytes, and unknown, BOS and EOS


def train_tokenizer(units: Sequence[Unit], vocab_size: int, out: Path, sample: int = SAMPLE_CHARACTERS) -> Tokenizer:
    """Train BPE on about `sample` characters, shared evenly among the units, and save it to `out`."""
    if vocab_size <= RESERVED:
        raise InputError(f"a vocabulary of {vocab_size} is too small: bytes and special tokens alone take {RESERVED}")
    if vocab_size > 1 << 20:
        raise InputError(f"a vocabulary of {vocab_size:,} is over the limit of {1 << 20:,}")
    with new_folder(out) as draft:
        # Read first: sentencepiece would swallow the reader's errors.
        sentences = [sentence for unit in units for sentence in _sentences(unit, sample // len(units))]
        if not sentences:
            raise InputError("the sources hold no text")
        (draft / MODEL_FILE).write_bytes(_train(sentences, vocab_size))
        tokenizer = Tokenizer(*convert(draft / MODEL_FILE))
        tokenizer.save(draft)
    return tokenizer


def _sentences(unit: Unit, budget: int) -> Iterator[str]:
    for text in unit.documents():
        for start in range(0, min(len(text), budget), SENTENCE):
            yield mended(text[start : start + SENTENCE])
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
        vocabulary = f"a vocabulary of {vocab_size}"
        if most := re.search(r"value <= (\d+)", str(error)):
            raise InputError(f"{vocabulary} is too large for this text; use {most[1]} or less") from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(f"{vocabulary} is too small for this text; use {least[1]} or more") from None
        raise InputError(f"sentencepiece cannot train on this text: {error}") from None
    return model.getvalue()
