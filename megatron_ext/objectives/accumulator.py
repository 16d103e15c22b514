"""Turns sums over micro-batches and replicas into the metrics in `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from .base import Term

Key = tuple[str, Term]  # an objective's name and one of its terms
Reduce = Callable[[Tensor], Tensor]  # sums a tensor over the replicas
Name = TypeVar("Name")


def reduced(values: Mapping[Name, Tensor], reduce: Reduce) -> dict[Name, float]:
    """Sum all the values over the replicas, in one reduction."""
    totals = reduce(torch.stack(list(values.values())).double()).tolist() if values else []
    return dict(zip(values, totals, strict=True))


def effective_rank(gram: Tensor) -> float:
    """Return exp(entropy) of the normalised singular values of stacked states X, from X^T X."""
    if not gram.isfinite().all():
        return float("nan")
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


class LossAccumulator:
    """Sums the losses. `diagnose` adds each depth, each head's agreement with the model, and the effective rank."""

    def __init__(self, diagnose: bool = False, lone_eos: Mapping[str, Tensor] | None = None) -> None:
        """`lone_eos` is what a `Predictor` decodes with: the `first_end` of a pass over rows of nothing else."""
        self.diagnose, self.lone_eos = diagnose, lone_eos
        self.first_end: Mapping[str, Tensor] = {}  # a predictor's streams [D], at the end of the first document
        self.counts: dict[Key, float] = defaultdict(float)  # over all replicas
        self._sums: dict[Key, Tensor] = {}
        self._agreements: dict[Key, Tensor] = {}
        self._unlabelled: dict[Key, Tensor] = {}
        self._gram: Tensor | None = None
        self._directions: Tensor | None = None  # [D + 1], the sum of the unit-length states, and their count

    def add(self, key: Key, term_sum: Tensor) -> None:
        self._sums[key] = term_sum.double() + self._sums.get(key, 0)

    def add_agreement(self, key: Key, count: Tensor) -> None:
        self._agreements[key] = count + self._agreements.get(key, 0)

    def add_unlabelled(self, key: Key, count: Tensor) -> None:
        """Record positions counted without a label. The error comes after the step, so as not to stall the device."""
        self._unlabelled[key] = count + self._unlabelled.get(key, 0)

    def add_states(self, states: Tensor, counted: Tensor) -> None:
        """Add `states` [B, T, D] to the similarity and the effective rank, where `counted` [B, T] is true."""
        flat, weights = states.detach().flatten(0, 1), counted.flatten().float()
        lengths = torch.linalg.vector_norm(flat, dim=-1, dtype=torch.promote_types(flat.dtype, torch.float32))
        directions = (flat * (weights / lengths.clamp(min=1e-12))[:, None]).sum(0)
        sums = torch.cat([directions, weights.sum()[None]]).double()
        self._directions = sums + (0 if self._directions is None else self._directions)
        if self.diagnose:
            stacked = (states.detach() * counted[..., None]).flatten(0, 1).double()
            self._gram = stacked.T @ stacked + (0 if self._gram is None else self._gram)

    def metrics(self, weights: Mapping[Key, float], reduce: Reduce) -> dict[str, float]:
        for (name, term), count in reduced(self._unlabelled, lambda counts: counts).items():
            if count:
                raise ValueError(
                    f"objective {name} counts {term} where no label is to be predicted; use batch.labelled"
                )
        means = self._means(self._sums, reduce)
        by_depth: dict[str, dict[int, float]] = defaultdict(dict)
        for key, mean in means.items():
            by_depth[_label(key)][key[1].depth] = mean
        metrics = {"loss": sum(weights[key] * mean for key, mean in means.items())}
        for label, depths in by_depth.items():
            metrics[f"loss/{label}"] = fmean(depths.values())
            if self.diagnose and len(depths) > 1:
                metrics |= {f"loss/{label}/{depth}": mean for depth, mean in depths.items()}
        for key, share in self._means(self._agreements, reduce).items():
            metrics[f"agreement/{_label(key)}/{key[1].depth}"] = share
        if self._directions is not None:
            sums = reduce(self._directions)
            metrics["state_similarity"] = float((sums[:-1] / sums[-1].clamp(min=1)).square().sum())
        if self._gram is not None:
            metrics["effective_rank"] = effective_rank(reduce(self._gram))
        return metrics

    def _means(self, sums: Mapping[Key, Tensor], reduce: Reduce) -> dict[Key, float]:
        totals = reduced(sums, reduce)
        return {key: total / self.counts[key] if self.counts[key] else 0.0 for key, total in totals.items()}


def _label(key: Key) -> str:
    name, term = key
    return f"{name}/{term.name}" if term.name else name
