"""Decodes one batch of rows, one forward pass at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.objectives.base import States

from .cache import Cache, Window
from .draft_length import DraftLengthPolicy
from .loading import Network


@dataclass(frozen=True)
class Sampler:
    """Samples tokens, and verifies drafts so that the output follows the model's own distribution."""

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


class DecodingSession:
    """The model has read row r up to `lengths[r]`. The token there is already chosen, and starts the next pass."""

    def __init__(self, network: Network, prompts: list[list[int]], room: int, sampler: Sampler) -> None:
        """`room` must fit the new tokens and two drafts: a row may end with one, and then idle beside the others."""
        self.network, self.sampler, self.device = network, sampler, network.head.device
        self.lengths, capacity = list(map(len, prompts)), max(map(len, prompts)) + room + 1
        self.tokens = torch.tensor([prompt + [0] * (capacity - len(prompt)) for prompt in prompts], device=self.device)
        self.cache = Cache(network.llama.config, len(prompts), capacity, network.head, network.attention)
        self.has_history = bool(network.drafter and network.drafter.attends)
        # The drafter reads the final states and, if it attends, the trunk's.
        shape = len(prompts), capacity, network.head.shape[1]
        self.states = [network.head.new_zeros(shape) for _ in range((1 + self.has_history) * bool(network.drafter))]
        self.drafted_up_to: dict[int, list[int]] = {}  # by depth, each row's length when the drafter last went there

    def start(self) -> list[list[int]]:
        """Prefill the prompts, and return each row's first token."""
        final = self._forward(Window([0] * len(self.lengths), max(self.lengths), self.device))
        logits = self.network.logits(final[self._window(-1, 1).index])
        tokens = self.sampler.verify(logits, self.tokens[:, :0], None)[1][:, None]
        self.tokens[self._window(0, 1).index] = tokens
        return tokens.tolist()

    def advance(self, policy: DraftLengthPolicy, active: list[bool]) -> list[list[int]]:
        """Draft, then verify in one pass. Return each active row's new tokens: its accepted drafts, and one more."""
        sources = list(self._draft(policy, active))
        window = self._window(0, len(sources) + 1)
        drafts = self.tokens[window.index][:, 1:]
        logits = self.network.logits(self._forward(window))
        stacked = self._to_full_vocabulary(torch.stack(sources, 1)) if sources and self.sampler.temperature else None
        accepted, following = self.sampler.verify(logits, drafts, stacked)
        counts, new = accepted.tolist(), []
        for row, (tokens, last) in enumerate(zip(drafts.tolist(), following.tolist(), strict=True)):
            new.append([*tokens[: counts[row]], last] if active[row] else [])
            self.lengths[row] += len(new[-1])
        self.tokens[self._window(0, 1).index] = following[:, None]
        policy.learn(len(sources), [count for count, is_active in zip(counts, active, strict=True) if is_active])
        return new

    def _forward(self, window: Window) -> Tensor:
        """Run the model on the window, and return the final states [B, width, D]."""
        llama = self.network.llama
        trunk, hidden = llama(llama.embed_tokens(self.tokens[window.index]), self.cache.attention_context(window))
        final = llama.norm(hidden)
        for buffer, states in zip(self.states, (final, trunk), strict=False):
            buffer[window.index] = states
        return final

    def _draft(self, policy: DraftLengthPolicy, active: list[bool]) -> Iterator[Tensor]:
        """Write each draft into `tokens`, and yield the distribution [B, draft vocabulary] that it came from."""
        drafter, embed, max_depth = self.network.drafter, self.network.llama.embed_tokens, policy.plan(self.has_history)
        if drafter is None or not max_depth:
            return
        width = 1
        if self.has_history:
            # Its cache lacks what was verified since, and its last entries may have read drafts that were rejected.
            since = self.drafted_up_to.get(max_depth, [0] * len(active))
            verified = max(now - then for now, then in zip(self.lengths, since, strict=True))
            width = min(max(self.lengths), max_depth + verified)
            self.drafted_up_to |= {depth: list(self.lengths) for depth in range(1, max_depth + 1)}
        window = self._window(-width, width)
        final, trunk = (self.states[number][window.index] for number in (0, -1))

        def following(distance: int) -> Tensor:
            return embed(self.tokens[:, distance:][window.index])

        guesses = drafter.draft(States(trunk, final, self.cache.attention_context(window), {}), following)
        for depth in range(1, max_depth + 1):
            logits = F.linear(next(guesses), self.network.draft_head)
            source = self.sampler.distribution(logits) if self.sampler.temperature or policy.uses_confidence else logits
            tokens = self.sampler.draw(source)
            tokens = tokens if self.network.draft_tokens is None else self.network.draft_tokens[tokens]
            self.tokens[self._window(depth, 1).index] = tokens[:, None]
            yield source
            if policy.uses_confidence:
                peaks = [peak for peak, is_active in zip(source.amax(-1).tolist(), active, strict=True) if is_active]
                if not policy.goes_on(peaks) and not self.has_history:
                    return

    def _to_full_vocabulary(self, sources: Tensor) -> Tensor:
        if (tokens := self.network.draft_tokens) is None:
            return sources
        return sources.new_zeros(*sources.shape[:2], len(self.network.head)).index_copy_(2, tokens, sources)

    def _window(self, offset: int, width: int) -> Window:
        return Window([length + offset for length in self.lengths], width, self.device)
