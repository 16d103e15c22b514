"""JTP (Ahn et al. 2025): one light attention layer over the next tokens, with the final state as the bottleneck."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..config.model import LlamaConfig
from ..model.attention import Attention, AttentionContext
from ..model.batch import Batch, ahead
from ..model.documents import Batched
from ..model.llama import rms_norm
from .base import Context, CrossEntropy, Following, Loss, States, Term
from .mtp import MultiToken


class Jtp(MultiToken):
    name = "jtp"
    reads = ("embedding",)

    class Config(MultiToken.Config):
        def products(self, model: LlamaConfig) -> float:
            attention = model.layer_products - 3 * model.dim * model.ffn_dim
            return (self.horizon + 1) * attention + self.horizon * model.vocab_size * model.dim

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.shape = context.model
        self.gamma = nn.Parameter(torch.tensor([0.1]))
        self.slot_norm = nn.LayerNorm(self.shape.dim, eps=self.shape.norm_eps)
        self.attention = Attention(self.shape, context.group)
        self.norm = rms_norm(self.shape)

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        depths = range(self.config.horizon + 1)
        outputs = self._attend(states.final, [ahead(states.embedding, j) for j in depths])
        return {Term(depth=k): CrossEntropy(self.norm(outputs[:, :, k] + states.final), k) for k in depths[1:]}

    def draft(self, recent: States, following: Following) -> Iterator[Tensor]:
        for k in range(1, self.config.horizon + 1):
            outputs = self._attend(recent.final, [following(j) for j in range(k + 1)])
            yield self.norm(outputs[:, -1, k] + recent.final[:, -1])

    def _attend(self, final: Tensor, embeddings: list[Tensor]) -> Tensor:
        """Attend over each position's slots, one for each embedding. Inputs [B, T, D] give [B, T, slots, D]."""
        slots = self.slot_norm(torch.stack(embeddings, dim=2) + self.gamma * final[:, :, None])
        positions = torch.arange(len(embeddings), device=slots.device).expand(final.shape[:2].numel(), -1)
        documents = Batched([(len(embeddings), len(positions))])
        return self.attention(slots, AttentionContext.of(positions, self.shape, documents))
