"""FSP-BoW (arXiv 2510.14751): a head predicts the set of tokens in x[t + 2 .. t + tau]."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from ..config.model import LlamaConfig
from ..config.section import Size
from ..model.batch import Batch
from .base import BagOfWords, Context, Corpus, Loss, Objective, ObjectiveConfig, States, Term
from .head import Head


class FspBagOfWords(Objective):
    name = "fsp_bow"

    class Config(ObjectiveConfig):
        tau: Annotated[Size, Field(ge=2)] | None = 12  # None takes the rest of the document
        weighting: Literal["tfidf", "uniform"] = "tfidf"

        def products(self, model: LlamaConfig) -> float:
            return model.layer_products + model.vocab_size * model.dim

    weights: Tensor

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        corpus = context.corpus
        assert corpus is not None, "FSP-BoW needs the corpus's counts"
        seq_len = len(corpus.label_counts) - 1
        self.max_size = min(config.tau or seq_len, seq_len) - 1
        self.head = Head(context)

        frequency = (corpus.token_counts + 1) / (corpus.token_counts + 1).sum()
        log_absent = _mean_window(corpus, self.max_size) * torch.log1p(-frequency)
        self.bias = nn.Parameter((torch.log(-torch.expm1(log_absent)) - log_absent).float())

        idf = torch.log((1 + corpus.documents) / (1 + corpus.document_counts)) + 1
        weights = idf / (idf @ frequency) if config.weighting == "tfidf" else torch.ones_like(idf)
        self.register_buffer("weights", weights.float(), persistent=False)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        """Count the windows' tokens, repeats included. Counted by positions, the loss would drown NTP."""
        return {Term(): (batch.remaining() - 1).clamp(0, self.max_size) * batch.labelled()}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        sizes = self.counts(batch)[Term()]
        return {Term(): BagOfWords(self.head(states), self.bias, self.weights, 2, sizes, self.max_size)}


def _mean_window(corpus: Corpus, max_size: int) -> float:
    """Return the mean window size. A document with n labels has one window of each size below n, cut to `max_size`."""
    windows = corpus.label_counts.flip(0).cumsum(0).flip(0)[2:]
    sizes = torch.arange(1, len(windows) + 1).clamp(max=max_size)
    return float((windows * sizes).sum() / windows.sum()) if windows.any() else 1.0
