"""Decides which steps skip their update, and stops a run that skips too many in a row."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from data_pipeline.errors import InputError

from ..config.recipe import Train

WINDOW = 64
MIN_HISTORY = 8


class SpikeSkipper:
    """Skips steps whose gradient norm is not finite, or over `spike_factor` times the median of recent applied ones."""

    def __init__(self, config: Train, recent_norms: Iterable[float] = (), in_a_row: int = 0) -> None:
        self.config, self.recent_norms, self.in_a_row = config, deque(recent_norms, WINDOW), in_a_row

    @property
    def limit(self) -> float:
        if self.config.spike_factor is None or len(self.recent_norms) < MIN_HISTORY:
            return math.inf
        return self.config.spike_factor * statistics.median(self.recent_norms)

    def skipped(self, norm: float) -> bool:
        """Record a step's gradient norm, and return whether the step was skipped. Call this once for each step."""
        skipped = not math.isfinite(norm) or norm > self.limit
        self.in_a_row = self.in_a_row + 1 if skipped else 0
        if norm and not skipped:
            self.recent_norms.append(norm)
        return skipped

    def check(self) -> None:
        if self.in_a_row > self.config.max_skipped:
            raise InputError(
                f"train.max_skipped: {self.in_a_row} steps in a row had a gradient that spiked or was not finite; "
                "branch from a checkpoint with a lower optimizer.lr, or with train.skip_batches"
            )
