"""One rank's part of the model: its slices of the student and of the teacher and, on the last stage, the losses."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..model.attention import Geometry, Mixer
from ..model.batch import Batch
from ..model.config import LlamaConfig
from ..model.documents import documents_in
from ..model.llama import Llama, tune_layers
from ..model.teacher import Teacher
from ..objectives.base import Context, States
from ..objectives.combined import Chosen, Objectives
from ..objectives.tally import Key, Reduce, Tally, reduced
from ..parallel.layers import Embedding
from ..parallel.stages import Route, Split
from ..parallel.tensor import TensorGroup

MicroBatches = Sequence[tuple[Tensor, ...]]  # each is rows [B, 3, T] and, if they are stored, the teacher's states


@dataclass(frozen=True)
class Round:
    """What the last stage must know before the micro-batches of a global batch arrive."""

    step: int
    scales: Mapping[Key, float]
    tally: Tally


class Stage(nn.Module):
    """Its parameters' names are the logical ones, whatever the layout."""

    def __init__(
        self,
        context: Context,
        chosen: Chosen,
        route: Route,
        split: Split,
        device: torch.device,
        layer_group: TensorGroup | None = None,
    ) -> None:
        """`layer_group` is for the backbone's layers, where they are sequence parallel."""
        super().__init__()
        config = self.config = context.model
        self.route, self.split, self.speed, self.group, self.device = route, split, context.speed, context.group, device
        self.first, self.last, self.has_heads = route.first, route.last, bool(chosen)
        self.lends_embedding = any("embedding" in kind.reads for kind, _ in chosen.values())
        # Then the first and the last stage each hold the table, and sum their gradients.
        self.shares_embedding = self.first != self.last and (config.tie_embeddings or self.lends_embedding)
        with device:
            layers = [number for stage in route.ours for number in split.student[stage]]
            embedding = self.first or self.shares_embedding
            self.model = Llama(config, context.group, layers, embedding, self.last, layer_group)
            if self.last and not config.tie_embeddings:
                self.lm_head = Embedding(config.vocab_size, config.dim, context.group)
        if self.last:
            self.objectives = Objectives(chosen, context).to(device)
        tune_layers(self, self.speed)
        self.teacher: Teacher | None = None
        self.round: Round | None = None
        self.expected: dict[int, deque[tuple[Mixer, Mixer | None]]] = {}  # by stage, for the student and the teacher

    @property
    def head(self) -> Embedding:
        return self.model.embed_tokens if self.config.tie_embeddings else self.lm_head

    def backbone(self) -> dict[str, nn.Module]:
        return {name: child for name, child in self.named_children() if name != "objectives"}

    def add_teacher(self, config: LlamaConfig, layer: int | None) -> Teacher:
        """This rank's slices of it, for the caller to fill."""
        layers = [number for stage in self.route.ours for number in self.split.teacher[stage]]
        with self.device:
            self.teacher = Teacher(config, self.group, layer, layers, self.first, self.last, self.model.layer_group)
        tune_layers(self.teacher.model, self.speed.model_copy(update={"recompute": "none"}))
        return self.teacher

    def begin_round(
        self, micro_batches: MicroBatches, step: int, tally: Tally, scale: int = 1, reduce: Reduce = torch.clone
    ) -> None:
        """Find each term's count over the whole global batch, before the first backward pass needs it."""
        if not self.last:
            return
        batch = Batch.unpack(torch.cat([rows for rows, *_ in micro_batches]), step)
        counts = reduced(self.objectives.counts(batch), reduce)
        weights = self.objectives.weights(counts, step)
        for key, count in counts.items():
            tally.counts[key] += count
        self.round = Round(step, {key: count and scale * weights[key] / count for key, count in counts.items()}, tally)

    def expect(self, micro_batches: MicroBatches) -> None:
        """Find all their documents now, on the host, so that no micro-batch has to wait for the device."""
        backend, device, found = self.speed.attention, self.device, []
        for rows in torch.stack([rows for rows, *_ in micro_batches]).cpu():
            backwards = documents_in(Batch.unpack(rows).flipped().positions, backend, device) if self.teacher else None
            found.append((documents_in(rows[:, 1], backend, device), backwards))
        self.expected = {stage: deque(found) for stage in self.route.ours}

    def forward(self, inputs: tuple[Tensor, ...], stage: int = 0) -> tuple[Tensor, ...] | Tensor:
        """(hidden, rows [B, 3, T], the teacher's states if any) -> the same or, at the last stage, the loss.

        The first stage takes no `hidden`. The teacher's states travel as bytes, because DeepSpeed wants a gradient
        for every float tensor.
        """
        rows, *carried = inputs[1:] if stage else inputs
        batch, tokens = Batch.unpack(rows, self.round.step if self.round else 0), self.model.layer_group
        documents, backwards = self.expected[stage].popleft()
        embedding = None if stage else self.model.embed_tokens(batch.tokens)
        hidden = inputs[0] if embedding is None else tokens.our_tokens(embedding)
        last = stage == self.route.stages - 1
        if self.teacher is not None:
            so_far = carried[0].view(hidden.dtype) if carried else None
            advanced = self.teacher.advance(batch, so_far, backwards, self.split.teacher[stage], last)
            carried = [advanced.contiguous().view(torch.uint8)]
        geometry = Geometry.of(batch.positions, self.config, documents)
        trunk, hidden = self.model(hidden, geometry, self.split.student[stage])
        if not last:
            return hidden.contiguous(), rows, *carried

        assert self.round is not None
        extras = {"teacher": carried[0].view(hidden.dtype)} if carried else {}
        if self.lends_embedding:
            extras["embedding"] = self.model.embed_tokens(batch.tokens) if embedding is None else embedding
        final = self.model.norm(tokens.all_tokens(hidden, batch.tokens.shape))
        trunk = tokens.all_tokens(trunk, batch.tokens.shape) if self.has_heads else trunk
        states = States(trunk, final, geometry, extras)
        loss = self.objectives(states, batch, self.head, self.round.scales, self.round.tally)
        # Our copy of the table must get a gradient even if no objective used it: the first stage waits for one.
        return loss + 0 * extras["embedding"][0, 0, 0] if self.lends_embedding and self.shares_embedding else loss
