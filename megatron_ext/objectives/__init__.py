"""Training objectives. This is all that a new one needs to import; docs/writing-an-objective.md is the guide."""

from ..model.batch import Batch, ahead
from ..model.streams import Encoder, LayerState
from ..parallel.layers import ColumnLinear, Embedding, Linear, RowLinear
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
    Predictor,
    SoftTargets,
    States,
    Term,
    Tokens,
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
    "Embedding",
    "Encoder",
    "Following",
    "Head",
    "LayerState",
    "Linear",
    "Loss",
    "Objective",
    "ObjectiveConfig",
    "Predictor",
    "RowLinear",
    "SoftTargets",
    "States",
    "Term",
    "Tokens",
    "ahead",
]
