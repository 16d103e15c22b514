"""One rank's part of the model: its slice of the student and of the teacher and, on the last stage, the losses."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..model.attention import Geometry
from ..model.batch import Batch
from ..model.config import LlamaConfig
from ..model.llama import Llama
from ..model.teacher import Teacher
from ..objectives.base import Context, States
from ..objectives.combined import Chosen, Objectives, with_ntp
from ..objectives.tally import Key, Tally
from ..parallel.layers import Embedding
from ..parallel.stages import split_layers


@dataclass(frozen=True)
class Round:
    """What the last stage must know before the micro-batches of a global batch arrive."""

    step: int
    scales: Mapping[Key, float]
    tally: Tally


def stage_layers(config: LlamaConfig, chosen: Chosen, stages: int) -> list[range]:
    losses = sum(objective.products(config) for _, objective in with_ntp(chosen).values())
    return split_layers(config.layers, stages, losses / config.layer_products)


class Stage(nn.Module):
    """Its parameters' names are the logical ones, whatever the layout."""

    def __init__(self, context: Context, chosen: Chosen, stage: int, stages: int, device: torch.device) -> None:
        super().__init__()
        config = self.config = context.model
        self.first, self.last = stage == 0, stage == stages - 1
        self.lends_embedding = any("embedding" in kind.reads for kind, _ in chosen.values())
        # Then the first and the last stage each hold the table, and sum their gradients.
        self.shares_embedding = (
            stages > 1 and (self.first or self.last) and (config.tie_embeddings or self.lends_embedding)
        )
        with device:
            layers = stage_layers(config, chosen, stages)[stage]
            self.model = Llama(config, context.group, layers, self.first or self.shares_embedding, norm=self.last)
            if self.last and not config.tie_embeddings:
                self.lm_head = Embedding(config.vocab_size, config.dim, context.group)
        if self.last:
            self.objectives = Objectives(chosen, context).to(device)
        self.teacher: Teacher | None = None
        self.round: Round | None = None

    def backbone(self) -> dict[str, nn.Module]:
        return {name: child for name, child in self.named_children() if name != "objectives"}

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | Tensor:
        """(hidden [B, T, D], rows [B, 3, T], the teacher's states if any) -> the same or, at the end, the loss.

        The first stage takes no `hidden`. The teacher's states travel as bytes, because DeepSpeed wants a gradient
        for every float tensor.
        """
        rows, *carried = inputs if self.first else inputs[1:]
        batch = Batch.unpack(rows, self.round.step if self.round else 0)
        hidden = embedding = self.model.embed_tokens(batch.tokens) if self.first else inputs[0]
        if self.teacher is not None:
            so_far = carried[0].view(hidden.dtype) if carried else None
            carried = [self.teacher.advance(batch, so_far).contiguous().view(torch.uint8)]
        geometry = Geometry.of(batch.positions, self.config)
        trunk, hidden = self.model(hidden, geometry)
        if not self.last:
            return hidden.contiguous(), rows, *carried

        assert self.round is not None
        extras = {"teacher": carried[0].view(hidden.dtype)} if carried else {}
        if self.lends_embedding:
            extras["embedding"] = embedding if self.first else self.model.embed_tokens(batch.tokens)
        states = States(trunk, self.model.norm(hidden), geometry, extras)
        head = self.model.embed_tokens if self.config.tie_embeddings else self.lm_head
        loss = self.objectives(states, batch, head, self.round.scales, self.round.tally)
        # Our copy of the table must get a gradient even if no objective used it: the first stage waits for one.
        return loss + 0 * extras["embedding"][0, 0, 0] if self.lends_embedding else loss
