"""MTP (Gloeckle et al. 2024): head k on the trunk predicts x[t + 1 + k]."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..config.model import LlamaConfig
from ..config.section import Few
from ..model.batch import Batch
from .base import Context, CrossEntropy, Drafter, Following, Loss, ObjectiveConfig, States, Term
from .head import Head


class MultiToken(Drafter):
    """What the multi-token baselines share: one cross-entropy at each depth."""

    class Config(ObjectiveConfig):
        horizon: Few = 1

        def products(self, model: LlamaConfig) -> float:
            return self.horizon * (model.layer_products + model.vocab_size * model.dim)

    config: Config

    @property
    def longest_draft(self) -> int:
        return self.config.horizon

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(depth=k): batch.labelled(k) for k in range(1, self.config.horizon + 1)}


class Mtp(MultiToken):
    name = "mtp"
    attends = True

    def __init__(self, config: MultiToken.Config, context: Context) -> None:
        super().__init__(config, context)
        self.heads = nn.ModuleList(Head(context) for _ in range(config.horizon))

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        return {Term(depth=k): CrossEntropy(head(states), k) for k, head in enumerate(self.heads, 1)}

    def draft(self, recent: States, following: Following) -> Iterator[Tensor]:
        return (head(recent)[:, -1] for head in self.heads)
