"""Computes means over seeds, and paired bootstrap intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from ..scores import Items

RESAMPLES = 2000
BATCH_SIZE = 100


def mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    return fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_interval(ours: Sequence[Items], theirs: Sequence[Items]) -> tuple[float, float]:
    """Return a 95% interval of our mean minus theirs. A resample draws shared documents, and each side's seeds."""
    generator, size, differences = np.random.default_rng(0), len(ours[0].values), []
    for _ in range(RESAMPLES // BATCH_SIZE):
        counts = generator.multinomial(size, np.full(size, 1 / size), BATCH_SIZE).astype(float)
        means = []
        for seeds in (ours, theirs):
            drawn = generator.multinomial(len(seeds), np.full(len(seeds), 1 / len(seeds)), BATCH_SIZE)
            means.append((np.stack([items.over(counts) for items in seeds], axis=1) * drawn).mean(1))
        differences.append(means[0] - means[1])
    low, high = np.quantile(np.concatenate(differences), [0.025, 0.975])
    return float(low), float(high)
