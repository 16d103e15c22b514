"""Next-token prediction, which is always on."""

from torch import Tensor

from ..config.model import LlamaConfig
from ..model.batch import Batch
from .base import CrossEntropy, Loss, Objective, ObjectiveConfig, States, Term


class NextToken(Objective):
    name = "ntp"

    class Config(ObjectiveConfig):
        def products(self, model: LlamaConfig) -> float:
            return model.vocab_size * model.dim

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(): batch.labelled()}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        return {Term(): CrossEntropy(states.final)}
