"""A contrastive future summary: each position must pick its own future out of the others in its row (InfoNCE).

foresight train tiny plugins=examples/contrastive.py objectives.contrastive.temperature=0.2
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from megatron_ext.objectives import Batch, Context, Head, Linear, Loss, Objective, ObjectiveConfig, States, Term, ahead


class Contrastive(Objective):
    name = "contrastive"  # its key under `objectives`
    reads = ("teacher",)  # so a recipe that names it trains the reverse model first

    class Config(ObjectiveConfig):  # `weight`, `schedule` and the `backbone_` keys are inherited
        temperature: PositiveFloat = 0.1

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        # Both are split over the tensor ranks, and take and give whole tensors.
        self.head = Head(context)
        self.projection = Linear(context.model.dim, context.teacher_dim, context.group)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        """Position t counts if x[t + 1] is scored and x[t + 2] is in its document."""
        return {Term(): batch.labelled() & batch.reaches(2)}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        guesses = F.normalize(self.projection(self.head(states)).float(), dim=-1)  # [B, T, teacher_dim]
        futures = F.normalize(ahead(states.teacher, 2).float(), dim=-1)
        scores = guesses @ futures.mT / self.config.temperature  # [B, T, T]

        # The rivals are the row's other counted futures. Were they the micro-batch's, its size would change the loss.
        # Each position keeps its own future too, so that the loss is finite even where it is not counted.
        own = torch.eye(scores.shape[-1], dtype=torch.bool, device=scores.device)
        allowed = self.counts(batch)[Term()][:, None, :] | own
        log_probs = scores.masked_fill(~allowed, -torch.inf).log_softmax(-1)
        return {Term(): -log_probs.diagonal(dim1=1, dim2=2)}  # [B, T]; the trainer masks, sums and divides
