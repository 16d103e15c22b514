"""FSP-RevLM (arXiv 2510.14751): a head predicts a reverse language model's summary of the future."""

from torch import Tensor

from ..model.batch import Batch, ahead
from ..parallel.layers import Linear
from .base import Context, Loss, Objective, ObjectiveConfig, States, Term
from .head import Head


class FspRevLM(Objective):
    name = "fsp_revlm"
    reads = ("teacher",)

    def __init__(self, config: ObjectiveConfig, context: Context) -> None:
        super().__init__(config, context)
        self.head = Head(context)
        self.projection = Linear(context.model.dim, context.teacher_dim, context.group)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(): batch.labelled() & batch.reaches(2)}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        # At t + 2 the teacher has seen neither x[t + 1] nor anything before it.
        error = self.projection(self.head(states)).float() - ahead(states.teacher, 2).float()
        return {Term(): error.square().mean(-1)}
