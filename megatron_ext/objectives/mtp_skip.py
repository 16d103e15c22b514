"""MTP-Skip: one MTP head predicts x[t + offset], with the offset drawn from 2..tau once a step."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Size
from ..model.batch import Batch
from ..model.initialize import seed_for
from .base import Context, CrossEntropy, Loss, Objective, ObjectiveConfig, States, Term
from .head import Head


class MtpSkip(Objective):
    name = "mtp_skip"

    class Config(ObjectiveConfig):
        tau: Annotated[Size, Field(ge=2)] = 12

        def products(self, model: LlamaConfig) -> float:
            return model.layer_products + model.vocab_size * model.dim

    config: Config

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.seed = context.seed
        self.head = Head(context)

    def offset(self, step: int) -> int:
        return 2 + seed_for(self.seed, self.name, step) % (self.config.tau - 1)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(): batch.labelled(self.offset(batch.step) - 1)}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        return {Term(): CrossEntropy(self.head(states), self.offset(batch.step) - 1)}
