"""Samples tokens, and verifies drafts so that the output follows the model's own distribution."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    generator: torch.Generator
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1

    def distribution(self, logits: Tensor) -> Tensor:
        """Turn logits [..., V] into the sampling distribution. At temperature 0, return the plain softmax."""
        logits = logits.float()
        if not self.temperature:
            return logits.softmax(-1)
        if self.temperature != 1:
            logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)
        probs = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probs.sort(descending=True)
            ranked = ranked * (ranked.cumsum(-1) - ranked < self.top_p)
            probs = probs.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))
        return probs

    def draw(self, weights: Tensor) -> Tensor:
        """Draw tokens [B] from weights [B, V], with one random number per row where torch.multinomial takes V."""
        if not self.temperature:
            return weights.argmax(-1)
        sums = weights.cumsum(-1, dtype=torch.double)
        return torch.searchsorted(sums, self._uniform(len(sums), 1, like=sums) * sums[:, -1:], right=True)[:, 0]

    def verify(self, logits: Tensor, drafts: Tensor, sources: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return how many of each row's drafts [B, k] are accepted, and the token that follows them.

        `logits` [B, k + 1, V] are the model's, and `sources` [B, k, V] what sampled drafts were drawn from.
        """
        rows = torch.arange(len(logits), device=logits.device)
        if not self.temperature:
            best = logits.argmax(-1)
            accepted = (best[:, :-1] == drafts).cumprod(1).sum(1)
            return accepted, best[rows, accepted]
        probs = self.distribution(logits)
        if sources is None:
            return torch.zeros_like(rows), self.draw(probs[:, 0])
        model_probs, draft_probs = (each.gather(2, drafts[..., None])[..., 0] for each in (probs, sources))
        accepted = (self._uniform(*drafts.shape, like=model_probs) * draft_probs < model_probs).cumprod(1).sum(1)
        target = probs[rows, accepted]
        residual = (target - F.pad(sources, (0, 0, 0, 1))[rows, accepted]).clamp_(min=0)
        # Two distributions that differ only by rounding can reject a draft and yet leave a zero residual.
        return accepted, self.draw(torch.where(residual.any(-1, keepdim=True), residual, target))

    def _uniform(self, *shape: int, like: Tensor) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=like.dtype, device=like.device)
