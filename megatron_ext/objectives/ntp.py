"""Next-token prediction, which is on unless its weight is 0."""

from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Amount, Count
from ..model.batch import Batch
from .base import Context, CrossEntropy, Loss, Objective, ObjectiveConfig, States, Term, ZLoss


class NextToken(Objective):
    name = "ntp"

    class Config(ObjectiveConfig):
        backbone_weight: Amount = 1.0
        backbone_warmup: Count = 0

        def products(self, model: LlamaConfig) -> float:
            return model.vocab_size * model.dim

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.z_loss = context.z_loss

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return dict.fromkeys([Term(), Term("z")] if self.z_loss else [Term()], batch.labelled())

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        losses: dict[Term, Loss] = {Term(): CrossEntropy(states.final, z_loss=self.z_loss)}
        return losses | ({Term("z"): ZLoss(states.final)} if self.z_loss else {})

    def term_weight(self, name: str) -> float:
        return self.z_loss if name == "z" else 1.0
