"""Defines a dataset's manifest. It is written last, so its presence means that the dataset is complete."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from .errors import InputError

FORMAT = 1
MANIFEST = "manifest.json"
FREQUENCIES = "frequencies.safetensors"
TOKENIZER = "tokenizer"
SPLITS = ("train", "val")


def checksum(content: bytes) -> str:
    return xxhash.xxh64_hexdigest(content)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh64).hexdigest()  # type: ignore[type-var]


class SplitCounts(BaseModel):
    rows: int
    tokens: int  # without padding
    documents: int


class TokenizerInfo(BaseModel):
    name: str
    fingerprint: str  # of the vocabulary alone; the rest is compared by the tokenizer's own files
    vocab_size: int
    bos: int
    eos: int


class Manifest(BaseModel):
    format: int = FORMAT
    document: str = "BOS text EOS"
    tokenizer: TokenizerInfo
    seq_len: int
    rows_per_shard: int  # in every shard but a split's last
    splits: dict[str, SplitCounts]
    checksums: dict[str, str]  # covers every file but the shards, whose checksums are in the indexes

    @property
    def id(self) -> str:
        """Return a hash that is equal for two datasets with the same rows and vocabulary, wherever they are stored."""
        indexes = [self.checksums[f"{split}/index.json"] for split in SPLITS]
        return checksum(json.dumps([self.tokenizer.fingerprint, indexes]).encode())

    @classmethod
    def parse(cls, content: bytes, location: str) -> Self:
        try:
            fields = json.loads(content)
            if fields["format"] > FORMAT:
                raise InputError(f"dataset {location} has format {fields['format']}, which needs a newer Foresight")
            return cls.model_validate(fields)
        except (ValueError, ValidationError, KeyError, TypeError):
            raise damaged(location, f"{MANIFEST} cannot be read") from None


def damaged(location: str, cause: str) -> InputError:
    return InputError(f"dataset {location} is damaged: {cause}; copy it or prepare it again")


@dataclass(frozen=True)
class Frequencies:
    """Holds token and document counts over the training split."""

    tokens: NDArray[np.int64]  # [V], how often each token occurs
    documents: NDArray[np.int64]  # [V], how many documents hold it
    targets: NDArray[np.int64]  # [T + 1], how many documents (their parts in one row) have n labels

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**safetensors.numpy.load(content))
