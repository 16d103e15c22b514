"""The Belief State Transformer (arXiv 2410.23506): a prefix and a suffix together predict the tokens next to each."""

from collections.abc import Mapping
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ..config.model import LlamaConfig
from ..config.section import Few, Size, Width
from ..model.batch import Batch
from ..model.initialize import seed_for
from ..model.llama import FeedForward, rms_norm
from ..model.streams import Encoder
from .base import Context, Loss, ObjectiveConfig, Predictor, States, Term, Tokens

NEXT, PREVIOUS = Term("next"), Term("previous")


class BeliefState(Predictor):
    name = "bst"

    class Config(ObjectiveConfig):
        pairs: Annotated[float, Field(ge=1, le=4096)] = 4  # the most in a row, for each of its tokens
        min_gap: Size = 1
        hidden: Width | None = None
        layers: Few | None = None  # of the backward encoder; by default the model's

        def width(self, dim: int) -> int:
            return self.hidden or -(-16 * dim // (3 * 128)) * 128

        def distances(self) -> dict[str, int]:
            return {"min_gap": self.min_gap}

        def products(self, model: LlamaConfig) -> float:
            return self.pairs * 2 * model.dim * (3 * self.width(model.dim) + model.vocab_size)

        def streams(self, model: LlamaConfig) -> dict[str, Encoder]:
            return {"backward": Encoder(model.model_copy(update={"layers": self.layers or model.layers}))}

    config: Config

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.seed, dim = context.seed, context.model.dim
        shape = context.model.model_copy(update={"dim": 2 * dim, "ffn_dim": config.width(dim)})
        self.mlp, self.norm = FeedForward(shape, context.group), rms_norm(shape)

    def belief(self, prefix: Tensor, suffix: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states [..., D] that predict the token after the prefix, and the one before the suffix."""
        joined = torch.cat([prefix, suffix.expand_as(prefix)], dim=-1)
        after, before = self.norm(joined + self.mlp(joined)).chunk(2, dim=-1)
        return after, before

    def predict(self, final: Tensor, end: Mapping[str, Tensor]) -> Tensor:
        return self.belief(final, end["backward"])[0]

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        _, j, used = self.pairs(batch)
        # x[j - 1] is the label of j - 2, unless it begins the document.
        scored = batch.labelled().gather(1, (j - 2).clamp(min=0)) & (batch.positions.gather(1, j) > 1)
        return {NEXT: used, PREVIOUS: used & scored}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        i, j, _ = self.pairs(batch)
        after, before = self.belief(_at(states.final, i), _at(states.stream("backward"), j))
        labels = batch.labels.gather(1, i), batch.labels.gather(1, (j - 2).clamp(min=0))
        return {NEXT: Tokens(after, labels[0]), PREVIOUS: Tokens(before, labels[1])}

    def term_weight(self, name: str) -> float:
        return 0.5

    def pairs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return i, j and whether the slot is used, each [B, slots], for pairs in which x[i + 1] is scored.

        A pair whose j ends the document is always taken. Decoding uses those, and would be skewed if their chance
        depended on the length that is left. The others fill the slots that remain, all with the same chance.
        """
        length, device, gap = batch.tokens.shape[1], batch.tokens.device, self.config.min_gap
        slots, remaining = torch.arange(int(self.config.pairs * length), device=device), batch.remaining()
        inner = (remaining - gap).clamp(min=0) * batch.labelled()
        # Number a row's pairs: first those with the document's end, by i, and then the inner ones, by i and j.
        sizes = torch.cat([(remaining >= gap) & batch.labelled(), inner], dim=1)
        stops = sizes.cumsum(1)
        ends, total = stops[:, length - 1, None], stops[:, -1:]
        room, others = len(slots) - ends, total - ends
        # Evenly spaced numbers from a random start, which comes from the seed, the step and the row alone.
        key = (batch.tokens * torch.arange(1, length + 1, device=device)).sum(1, keepdim=True)
        start = (key + seed_for(self.seed, self.name, batch.step) % 2**62) % others.clamp(min=1)
        sampled = ends + ((slots - ends) * others + start) // room
        numbers = torch.where((slots >= ends) & (others > room), sampled, slots)
        used = numbers < total
        places = torch.searchsorted(stops, numbers, right=True) * used
        i, nth = places % length, numbers - (stops - sizes).gather(1, places)
        return i, (i + torch.where(places < length, remaining.gather(1, i), gap + nth)) * used, used


def _at(states: Tensor, columns: Tensor) -> Tensor:
    """Pick [B, N, D] from states [B, T, D]. A state is in many pairs, so its gradient is summed in fp32."""
    rows = torch.arange(len(states), device=states.device)[:, None] * states.shape[1]
    upcast = states.flatten(0, 1).to(torch.promote_types(states.dtype, torch.float32))
    return F.embedding(rows + columns, upcast).to(states.dtype)
