"""JTP (Ahn et al. 2025): one light attention layer over the next tokens, with the final state as the bottleneck."""

import torch
from torch import nn

from ..model.attention import Attention, Geometry
from ..model.batch import Batch, ahead
from ..model.config import LlamaConfig
from ..model.documents import Batched
from ..model.llama import rms_norm
from .base import Context, CrossEntropy, Loss, States, Term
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
        embeddings = torch.stack([ahead(states.embedding, j) for j in depths], dim=2)  # [B, T, d + 1, D]
        slots = self.slot_norm(embeddings + self.gamma * states.final[:, :, None])
        positions = torch.arange(len(depths), device=slots.device).expand(batch.tokens.numel(), -1)
        outputs = self.attention(slots, Geometry.of(positions, self.shape, Batched([(len(depths), len(positions))])))
        return {Term(depth=k): CrossEntropy(self.norm(outputs[:, :, k] + states.final), k) for k in depths[1:]}
