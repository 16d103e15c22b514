"""Training objectives. This is all that a new one needs to import; docs/writing-an-objective.md is the guide."""

from ..model.batch import Batch, ahead
from ..parallel.layers import ColumnLinear, Linear, RowLinear
from .base import (
    BagOfWords,
    Context,
    Corpus,
    CrossEntropy,
    Divergence,
    Drafter,
    Following,
    Loss,
    Objective,
    ObjectiveConfig,
    States,
    Term,
)
from .head import Head

__all__ = [
    "BagOfWords",
    "Batch",
    "ColumnLinear",
    "Context",
    "Corpus",
    "CrossEntropy",
    "Divergence",
    "Drafter",
    "Following",
    "Head",
    "Linear",
    "Loss",
    "Objective",
    "ObjectiveConfig",
    "RowLinear",
    "States",
    "Term",
    "ahead",
]
