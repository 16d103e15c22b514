"""One rank's part of the model: its slices of the student and of the teacher and, on the last stage, the losses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..config.layout import PipelineLayout
from ..config.model import PerformanceConfig
from ..model.attention import AttentionContext, AttentionFn
from ..model.batch import Batch
from ..model.documents import documents_in
from ..model.llama import Llama, tune_layers
from ..model.teacher import Teacher
from ..objectives.accumulator import Key, LossAccumulator, Reduce, reduced
from ..objectives.base import Context, Corpus, States
from ..objectives.combined import Objectives
from ..parallel.layers import Embedding
from ..parallel.stages import LayerSplit
from ..parallel.tensor import SequenceGroup, TensorGroup
from .spec import ModelSpec

MicroBatches = Sequence[tuple[Tensor, ...]]  # each is rows [B, 3, T] and, if they are stored, the teacher's states


@dataclass(frozen=True)
class StepContext:
    """What the last stage must know before the micro-batches of a global batch arrive."""

    step: int
    scales: Mapping[Key, float]
    accumulator: LossAccumulator


@dataclass(frozen=True)
class Unit:
    """A part of the model whose weights are filled, gathered and reduced together."""

    name: str  # the prefix of its parameters' names in a checkpoint
    module: nn.Module
    stage: int
    of_teacher: bool = False


class Stage(nn.Module):
    """Holds one rank's modules. Its parameters keep their logical names, whatever the layout.

    It is built on the default device with its matrices empty, which on a CPU takes no memory until they are filled.
    """

    def __init__(
        self,
        spec: ModelSpec,
        speed: PerformanceConfig,
        pipeline: PipelineLayout,
        split: LayerSplit,
        group: TensorGroup,
        sequence: bool = False,
        corpus: Corpus | None = None,
    ) -> None:
        super().__init__()
        config = spec.model
        self.spec, self.speed, self.pipeline, self.split, self.group = spec, speed, pipeline, split, group
        self.first, self.last = pipeline.first, pipeline.last
        self.sequence = sequence and group.size > 1
        self.lends_embedding = any("embedding" in kind.reads for kind, _ in spec.objectives.values())
        # Then the first and the last stage each hold the table, and sum their gradients.
        self.shares_embedding = self.first != self.last and (config.tie_embeddings or self.lends_embedding)
        layer_group = SequenceGroup(**vars(group)) if self.sequence else group
        layers = [number for stage in pipeline.ours for number in split.student[stage]]
        self.model = Llama(config, group, layers, self.first or self.shares_embedding, self.last, layer_group)
        if self.last and not config.tie_embeddings:
            self.lm_head = Embedding(config.vocab_size, config.dim, group)
        self.requires_grad_(not spec.frozen)
        if self.last:
            with torch.device("cpu"):  # an objective may compute with the corpus
                corpus = corpus or Corpus.uniform(config.vocab_size, spec.seq_len)
                context = Context(config, group, spec.seed, spec.teacher_dim, corpus, speed, spec.z_loss)
                self.objectives = Objectives(spec.objectives, context)
        tune_layers(self, speed, fp8=spec.precision == "fp8")
        self.teacher: Teacher | None = None
        if shape := spec.online_teacher:
            layers = [number for stage in pipeline.ours for number in split.teacher[stage]]
            self.teacher = Teacher(shape, group, spec.teacher_layer, layers, self.first, self.last, layer_group)
            tune_layers(self.teacher.model, speed.model_copy(update={"recompute": "none"}))
        self.round: StepContext | None = None
        self.documents: list[tuple[AttentionFn, AttentionFn | None]] = []  # (student, teacher) for each micro-batch
        self._upcoming: dict[int, Iterator[tuple[AttentionFn, AttentionFn | None]]] = {}

    @property
    def head(self) -> Embedding:
        return self.model.embed_tokens if self.spec.model.tie_embeddings else self.lm_head

    def units(self) -> list[Unit]:
        """List every module that has weights, in the order in which a micro-batch first needs them."""
        units, ours, teacher = [], self.pipeline.ours, self.teacher.model if self.teacher else None
        if self.first or self.shares_embedding:
            units.append(Unit("model.embed_tokens", self.model.embed_tokens, ours[0]))
        if teacher and self.first:
            units.append(Unit("model.embed_tokens", teacher.embed_tokens, 0, of_teacher=True))
        for stage in ours:
            for llama, numbers in ((teacher, self.split.teacher[stage]), (self.model, self.split.student[stage])):
                if llama is not None:
                    of_teacher = llama is teacher
                    units += [Unit(f"model.layers.{n}", llama.layers[str(n)], stage, of_teacher) for n in numbers]
                    if stage == self.pipeline.stages - 1 and hasattr(llama, "norm"):
                        units.append(Unit("model.norm", llama.norm, stage, of_teacher))
        if self.last:
            units += [Unit(f"objectives.{name}", each, ours[-1]) for name, each in self.objectives.members().items()]
            units += [] if self.spec.model.tie_embeddings else [Unit("lm_head", self.lm_head, ours[-1])]
        return units

    def received(self, rows: int, device: torch.device) -> tuple[Tensor, ...]:
        """Allocate what every stage but the first receives for a micro-batch of `rows`."""
        spec = self.spec
        tokens = (rows * spec.seq_len // self.group.size,) if self.sequence else (rows, spec.seq_len)
        tensors = [
            torch.empty(*tokens, spec.model.dim, dtype=spec.dtype, device=device),
            torch.empty(rows, 3, spec.seq_len, dtype=torch.int32, device=device),
        ]
        if spec.teacher:
            tokens = (rows, spec.seq_len) if spec.stored_states else tokens
            tensors.append(torch.empty(*tokens, spec.teacher_dim, dtype=spec.dtype, device=device).view(torch.uint8))
        return tuple(tensors)

    def begin_step(
        self,
        micro_batches: MicroBatches,
        step: int,
        accumulator: LossAccumulator,
        scale: int = 1,
        reduce: Reduce = torch.clone,
    ) -> None:
        """Find the documents, and each term's count over the whole global batch, before any micro-batch runs.

        No micro-batch then has to wait for a number from the device.
        """
        stacked = torch.stack([rows for rows, *_ in micro_batches])
        self.documents = [self._documents_in(Batch.unpack(rows), stacked.device) for rows in stacked.cpu()]
        self._upcoming = {stage: iter(self.documents) for stage in self.pipeline.ours}
        if not self.last:
            return
        counts = reduced(self.objectives.counts(Batch.unpack(stacked.flatten(0, 1), step)), reduce)
        weights = self.objectives.weights(counts, step)
        for key, count in counts.items():
            accumulator.counts[key] += count
        scales = {key: count and scale * weights[key] / count for key, count in counts.items()}
        self.round = StepContext(step, scales, accumulator)

    def _documents_in(self, batch: Batch, device: torch.device) -> tuple[AttentionFn, AttentionFn | None]:
        backend = self.speed.attention
        backwards = documents_in(batch.flipped(), backend, device) if self.teacher else None
        return documents_in(batch, backend, device), backwards

    def forward(self, inputs: tuple[Tensor, ...], stage: int = 0) -> tuple[Tensor, ...] | Tensor:
        """Map (hidden, rows [B, 3, T], the teacher's states if any) to the same or, at the last stage, to the loss.

        The first stage takes no `hidden`. The teacher's states travel as bytes, because DeepSpeed wants a gradient
        for every float tensor.
        """
        rows, *carried = inputs[1:] if stage else inputs
        batch, tokens = Batch.unpack(rows, self.round.step if self.round else 0), self.model.layer_group
        documents, backwards = next(self._upcoming[stage])
        embedding = None if stage else self.model.embed_tokens(batch.tokens)
        hidden = inputs[0] if embedding is None else tokens.scatter_tokens(embedding)
        last = stage == self.pipeline.stages - 1
        if self.teacher is not None:
            so_far = carried[0].view(hidden.dtype) if carried else None
            advanced = self.teacher.advance(batch, so_far, backwards, self.split.teacher[stage], last)
            carried = [advanced.contiguous().view(torch.uint8)]
        attention_context = AttentionContext.of(batch.positions, self.spec.model, documents)
        trunk, hidden = self.model(hidden, attention_context, self.split.student[stage])
        if not last:
            return hidden.contiguous(), rows, *carried

        assert self.round is not None
        extras = {"teacher": carried[0].view(hidden.dtype)} if carried else {}
        if self.lends_embedding:
            extras["embedding"] = self.model.embed_tokens(batch.tokens) if embedding is None else embedding
        final = self.model.norm(tokens.gather_tokens(hidden, batch.tokens.shape))
        trunk = tokens.gather_tokens(trunk, batch.tokens.shape) if self.spec.objectives else trunk
        states = States(trunk, final, attention_context, extras)
        return self.objectives(states, batch, self.head, self.round.scales, self.round.accumulator)
