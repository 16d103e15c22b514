"""NextLat (arXiv 2511.05963): a small network predicts the next final state from this one and the next token."""

from collections.abc import Iterator
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Amount, Few, Width
from ..model.batch import Batch, ahead
from ..model.llama import rms_norm
from ..parallel.layers import ColumnLinear, Linear, RowLinear
from .base import Context, Divergence, Drafter, Following, Loss, ObjectiveConfig, States, Term


class NextLat(Drafter):
    name = "nextlat"
    reads = ("embedding",)

    class Config(ObjectiveConfig):
        backbone_weight: Amount = 0.1  # ours: its latent term pulls harder than a cross-entropy does
        horizon: Few = 1
        hidden: Width | None = None
        lambda_h: Amount = 1.0
        lambda_kl: Amount = 1.0

        def width(self, dim: int) -> int:
            """Return the hidden width, by default about 3.2 D: the paper's 6,528 at D = 2,048."""
            return self.hidden or max(1, round(3.2 * dim / 64)) * 64

        def products(self, model: LlamaConfig) -> float:
            width = self.width(model.dim)
            divergence = 2 / 3 * model.vocab_size * model.dim if self.lambda_kl else 0  # W gets no gradient
            return self.horizon * (width * (3 * model.dim + width) + divergence)

    config: Config

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        dim = context.model.dim
        width = config.width(dim)
        self.norm = rms_norm(context.model, 2 * dim)
        self.w1 = ColumnLinear(2 * dim, width, context.group)
        self.w2 = RowLinear(width, width, context.group)
        self.w3 = Linear(width, dim, context.group)

    def step(self, state: Tensor, embedding: Tensor) -> Tensor:
        """Predict the next state from a state and the next token's embedding, both [..., D]."""
        change: Tensor = self.w3(F.gelu(self.w2(F.gelu(self.w1(self.norm(torch.cat([embedding, state], dim=-1)))))))
        return state + change

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        depths = range(1, self.config.horizon + 1)
        latent = {Term("latent", k): batch.reaches(k) for k in depths}
        return latent | {Term("kl", k): batch.labelled(k) for k in depths if self.config.lambda_kl}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        losses: dict[Term, Loss] = {}
        predicted = states.final
        for k in range(1, self.config.horizon + 1):
            predicted = self.step(predicted, ahead(states.embedding, k))
            target = ahead(states.final.detach(), k)
            losses[Term("latent", k)] = F.smooth_l1_loss(predicted.float(), target.float(), reduction="none").mean(-1)
            if self.config.lambda_kl:
                losses[Term("kl", k)] = Divergence(predicted, k)
        return losses

    def draft(self, recent: States, following: Following) -> Iterator[Tensor]:
        state = recent.final[:, -1]
        for k in count(1):
            state = self.step(state, following(k)[:, -1])
            yield state

    def term_weight(self, name: str) -> float:
        return self.config.lambda_h if name == "latent" else self.config.lambda_kl
