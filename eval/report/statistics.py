"""Means over seeds, and paired bootstrap intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from ..scores import Items

RESAMPLES = 2000
AT_A_TIME = 100


def mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    return fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_interval(ours: Sequence[Items], theirs: Sequence[Items]) -> tuple[float, float]:
    """95%, of our mean over seeds less theirs. A resample draws the same documents for both, and each side's seeds."""
    generator, size, differences = np.random.default_rng(0), len(ours[0].values), []
    for _ in range(RESAMPLES // AT_A_TIME):
        counts = generator.multinomial(size, np.full(size, 1 / size), AT_A_TIME).astype(float)
        means = []
        for seeds in (ours, theirs):
            drawn = generator.multinomial(len(seeds), np.full(len(seeds), 1 / len(seeds)), AT_A_TIME)
            means.append((np.stack([items.over(counts) for items in seeds], axis=1) * drawn).mean(1))
        differences.append(means[0] - means[1])
    low, high = np.quantile(np.concatenate(differences), [0.025, 0.975])
    return float(low), float(high)
