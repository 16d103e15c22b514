"""NITP (arXiv 2605.24956): the final state predicts the next token's state in an early layer."""

import torch.nn.functional as F
from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Few, Width
from ..model.batch import Batch, ahead
from ..model.llama import FeedForward
from ..model.streams import LayerState
from .base import Context, Loss, Objective, ObjectiveConfig, States, Term


class NextImplicitToken(Objective):
    name = "nitp"

    class Config(ObjectiveConfig):
        layer: Few | None = None  # by default a fifth of the depth
        hidden: Width | None = None

        def width(self, dim: int) -> int:
            return self.hidden or 4 * dim

        def products(self, model: LlamaConfig) -> float:
            return 3 * model.dim * self.width(model.dim)

        def streams(self, model: LlamaConfig) -> dict[str, LayerState]:
            return {"early": LayerState(self.layer or max(1, round(model.layers / 5)))}

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        shape = context.model.model_copy(update={"ffn_dim": config.width(context.model.dim)})
        self.mlp = FeedForward(shape, context.group)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(): batch.labelled() & batch.reaches(1)}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        target = ahead(states.stream("early"), 1)
        return {Term(): 1 - F.cosine_similarity(self.mlp(states.final).float(), target.float(), dim=-1)}
