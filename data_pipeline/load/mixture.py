"""Describes one run's data: its datasets, the subset of each that it may use, and how much it has used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..chat import ChatTemplate
from ..errors import InputError
from .dataset import Dataset
from .order import Order, Ranges, Stretch, Subset

WeightedDatasets = Mapping[str, tuple[Dataset, float]]  # maps each source's name to its dataset and weight


@dataclass(frozen=True)
class Source:
    name: str
    dataset: Dataset
    share: float  # the fraction of all rows that are drawn from this source
    train: Subset
    val: list[int]
    states: Mapping[str, Path] | None = None  # maps each split to a teacher's stored states for those rows

    def rows(self, split: str) -> Subset | list[int]:
        return self.train if split == "train" else self.val


@dataclass(frozen=True)
class Usage:
    tokens: int
    unique_tokens: int
    epochs: float


@dataclass(frozen=True)
class Mixture:
    sources: list[Source]

    @classmethod
    def of(
        cls, datasets: WeightedDatasets, unique_tokens: int | None = None, subset_seed: int = 0, val_rows: int = 0
    ) -> "Mixture":
        """Build the mixture. The budget of unique tokens is divided among the sources by weight."""
        first, _ = next(iter(datasets.values()))
        total = sum(weight for _, weight in datasets.values())
        sources = []
        # Sort, so that the order in which a recipe lists its sources changes nothing.
        for name, (dataset, weight) in sorted(datasets.items()):
            _check_compatible(dataset, first)
            manifest = dataset.manifest
            budget = None if unique_tokens is None else round(unique_tokens * weight / total)
            size = _rows_for_budget(budget, dataset)
            train = Subset(manifest.splits["train"].rows, manifest.rows_per_shard, size, subset_seed)
            held_out = manifest.splits["val"].rows
            taken = min(val_rows, held_out)
            val = [index * held_out // taken for index in range(taken)]
            sources.append(Source(name, dataset, weight / total, train, val))
        return cls(sources)

    @property
    def seq_len(self) -> int:
        return self.sources[0].dataset.manifest.seq_len

    @property
    def rows(self) -> int:
        """Return the number of rows in an epoch."""
        return sum(len(source.train) for source in self.sources)

    def commonest_tokens(self, count: int) -> list[int]:
        counts = [source.dataset.frequencies().tokens for source in self.sources]
        shares = np.array([source.share / each.sum() for source, each in zip(self.sources, counts, strict=True)])
        return np.argsort(-(shares @ np.stack(counts)), kind="stable")[:count].tolist()

    @property
    def keys(self) -> list[str]:
        return source_keys([source.dataset.manifest.id for source in self.sources])

    @property
    def shares(self) -> list[float]:
        return [source.share for source in self.sources]

    def order(self, global_batch: int, seed: int, skipped: Ranges = (), earlier: Sequence[Stretch] = ()) -> Order:
        subsets = [source.train for source in self.sources]
        return Order(subsets, self.shares, global_batch, seed, skipped, earlier, self.keys)

    def chat_template(self) -> ChatTemplate | None:
        """Return the template of the sources that hold chats."""
        found = {each.dataset.location: chat for each in self.sources if (chat := each.dataset.chat_template())}
        if len({each.template for each in found.values()}) > 1:
            raise InputError(f"the chats in {' and '.join(found)} have different templates; prepare them with one")
        return next(iter(found.values()), None)

    def usage(self, order: Order, steps: int) -> dict[str, Usage]:
        """Return each source's usage after `steps` steps. Tokens count whole rows, less a whole dataset's padding."""
        usage = {}
        for number, source in enumerate(self.sources):
            drawn, distinct = order.usage(number, steps)
            counts = source.dataset.manifest.splits["train"]
            unique = counts.tokens if distinct == counts.rows else distinct * self.seq_len
            usage[source.name] = Usage(drawn * self.seq_len, unique, drawn / len(source.train))
        return usage


def source_keys(ids: list[str]) -> list[str]:
    """Name each source by its dataset's id, so that a branch knows it under any name. One may be there twice."""
    return [f"{each}.{ids[:number].count(each)}" for number, each in enumerate(ids)]


def _check_compatible(dataset: Dataset, first: Dataset) -> None:
    ours, theirs = dataset.manifest, first.manifest
    if dataset is not first and dataset.tokenizer().fingerprint != first.tokenizer().fingerprint:
        raise InputError(
            f"dataset {dataset.location} was made with another tokenizer than {first.location}; prepare both with one"
        )
    if ours.seq_len != theirs.seq_len:
        raise InputError(
            f"dataset {dataset.location} has rows of {ours.seq_len} tokens and {first.location} of {theirs.seq_len}; "
            "prepare both with one --seq-len"
        )


def _rows_for_budget(budget: int | None, dataset: Dataset) -> int:
    counts, seq_len, location = dataset.manifest.splits["train"], dataset.manifest.seq_len, dataset.location
    if budget is None or counts.tokens == budget:
        return counts.rows
    if budget > counts.rows * seq_len:
        raise InputError(
            f"data.unique_tokens: {budget:,} are asked of {location}, which has {counts.tokens:,}; lower it"
        )
    if budget < seq_len:
        raise InputError(f"data.unique_tokens: {location} gets {budget}, less than a row of {seq_len}; raise it")
    return budget // seq_len
