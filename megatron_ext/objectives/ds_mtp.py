"""DeepSeek-V3's MTP: a chain of layers, each told one more of the true tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..config.model import LlamaConfig
from ..model.attention import AttentionContext
from ..model.batch import Batch, ahead
from ..model.llama import Layer, rms_norm
from ..parallel.layers import Linear
from .base import Context, CrossEntropy, Following, Loss, States, Term
from .mtp import MultiToken


class Link(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        model = context.model
        self.state_norm = rms_norm(model)
        self.embedding_norm = rms_norm(model)
        self.merge = Linear(2 * model.dim, model.dim, context.group)
        self.layer = Layer(model, context.group)
        self.norm = rms_norm(model)

    def forward(self, state: Tensor, embedding: Tensor, attention_context: AttentionContext) -> tuple[Tensor, Tensor]:
        """Return the next link's state and the output head's input. All tensors are [B, T, D]."""
        merged = self.merge(torch.cat([self.state_norm(state), self.embedding_norm(embedding)], dim=-1))
        state = self.layer(merged, attention_context)
        return state, self.norm(state)


class DeepSeekMtp(MultiToken):
    name = "ds_mtp"
    reads = ("embedding",)
    attends = True
    distils = False

    class Config(MultiToken.Config):
        def products(self, model: LlamaConfig) -> float:
            return super().products(model) + self.horizon * 2 * model.dim**2

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.links = nn.ModuleList(Link(context) for _ in range(config.horizon))

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        losses: dict[Term, Loss] = {}
        state = states.final
        for k, link in enumerate(self.links, 1):
            # Near a document's end this reads the next one's tokens, but only at positions that no counted one sees.
            state, output = link(state, ahead(states.embedding, k), states.geometry)
            losses[Term(depth=k)] = CrossEntropy(output, k, distil=self.distils)
        return losses

    def draft(self, recent: States, following: Following) -> Iterator[Tensor]:
        state = recent.final
        for k, link in enumerate(self.links, 1):
            state, output = link(state, following(k), recent.geometry)
            yield output[:, -1]
