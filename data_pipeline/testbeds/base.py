"""Provides what the testbeds share: a word vocabulary, a split that keeps held-out problems unseen, and packing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Annotated

import numpy as np
import tokenizers
import xxhash
from pydantic import BaseModel, ConfigDict, Field

from ..errors import InputError
from ..rows import NO_LABEL, Row
from ..tokenizer import Tokenizer
from ..writing import write_dataset

SETTINGS = "testbed.json"  # the file in the dataset that holds the testbed's settings
BOS, EOS = "<s>", "</s>"
MAX_REJECTIONS = 20_000  # the limit on consecutive draws that give no example of the wanted split


@dataclass(frozen=True)
class Example:
    words: list[str]
    prompt: int  # how many of them are not scored
    held_out: bool
    labels: list[str] | None = None


class Testbed(BaseModel, ABC):
    model_config = ConfigDict(extra="forbid", frozen=True)

    train_size: Annotated[int, Field(ge=1, le=10**7)] = 200_000
    test_size: Annotated[int, Field(ge=1, le=10**6)] = 1000
    seed: int = 0

    @abstractmethod
    def words(self) -> list[str]:
        """Return the vocabulary's words other than BOS and EOS."""

    @property
    @abstractmethod
    def seq_len(self) -> int: ...

    @abstractmethod
    def draw(self, random: Random) -> Example | None: ...

    @cached_property
    def vocabulary(self) -> list[str]:
        return [BOS, EOS, *self.words()]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.vocabulary)}

    def holds_out(self, problem: object) -> bool:
        """Hold out a tenth of all problems by their hash, so that none can land in both splits."""
        return xxhash.xxh64_intdigest(repr((self.seed, problem)).encode()) % 10 == 0

    def examples(self, held_out: bool) -> Iterator[Example]:
        random = Random(f"{self.seed} {held_out}")
        for _ in range(self.test_size if held_out else self.train_size):
            drawn = (self.draw(random) for _ in range(MAX_REJECTIONS))
            if (example := next((each for each in drawn if each and each.held_out == held_out), None)) is None:
                raise InputError("data.testbed: these sizes give too few problems to hold some out; raise them")
            yield example

    def files(self) -> dict[str, bytes]:
        return {SETTINGS: self.model_dump_json().encode()}

    def write(self, out: Path) -> None:
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(self.ids, EOS))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens([BOS, EOS])
        train, val = (list(self._packed(self.examples(held_out))) for held_out in (False, True))
        write_dataset(out, Tokenizer(backend, self.ids[BOS], self.ids[EOS]), train, val, files=self.files())

    def _packed(self, examples: Iterator[Example]) -> Iterator[Row]:
        """Pack the examples into rows without splitting any of them."""
        row: list[Example] = []
        for example in examples:
            if sum(len(each.words) for each in (*row, example)) > self.seq_len:
                yield self._row(row)
                row = []
            row.append(example)
        yield self._row(row)

    def _row(self, examples: list[Example]) -> Row:
        def padded(words: list[str], padding: int) -> np.typing.NDArray[np.int32]:
            return np.array([*map(self.ids.__getitem__, words), *[padding] * (self.seq_len - len(words))], np.int32)

        tokens = padded([word for each in examples for word in each.words], self.ids[EOS])
        lengths = np.array([len(each.words) for each in examples])
        prompts = np.array([each.prompt for each in examples])
        labels = [word for each in examples for word in each.labels or ()]
        return Row(tokens, lengths, prompts, padded(labels, NO_LABEL) if labels else None)
