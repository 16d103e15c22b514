"""Token order prediction (Zuhri et al. 2026): an unembedding of its own ranks the tokens by how soon they come."""

import torch
from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Size
from ..model.batch import NO_LABEL, Batch
from ..parallel.layers import Embedding
from .base import Context, Loss, Objective, ObjectiveConfig, SoftTargets, States, Term

# The target falls by a factor of e with each place, so all later tokens together have under 1e-10 of it.
FARTHEST = 24


class TokenOrder(Objective):
    name = "top"

    class Config(ObjectiveConfig):
        window: Size | None = None  # None takes the rest of the document

        def products(self, model: LlamaConfig) -> float:
            return model.vocab_size * model.dim

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.window = min(config.window or FARTHEST, FARTHEST)
        self.unembedding = Embedding(context.model.vocab_size, context.model.dim, context.group)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term(): batch.labelled()}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        distances = torch.arange(self.window, device=batch.labels.device)
        tokens = torch.nn.functional.pad(batch.labels, (0, self.window - 1)).unfold(1, self.window, 1)  # [B, T, window]
        tokens = tokens.masked_fill(distances > batch.remaining()[..., None], NO_LABEL)
        repeated = (tokens[..., None] == tokens[..., None, :]).tril(-1).any(-1)
        weights = (-distances.float()).exp() * (tokens != NO_LABEL) * ~repeated
        probs = weights / weights.sum(-1, keepdim=True).clamp(min=1)
        return {Term(): SoftTargets(states.final, self.unembedding, tokens, probs)}
