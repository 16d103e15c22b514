"""One rank's part of the model: its slices of the student and of any encoders and, on the last stage, the losses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..config.layout import PipelineLayout
from ..config.model import PerformanceConfig
from ..model.attention import AttentionContext, AttentionFn
from ..model.batch import Batch
from ..model.documents import documents_in
from ..model.llama import Layer, Llama, tune_layers
from ..model.streams import EncoderModel, LayerState, Stored, width_of
from ..objectives.accumulator import Key, LossAccumulator, Reduce, reduced
from ..objectives.base import Context, Corpus, States
from ..objectives.combined import Objectives, scale_gradient
from ..parallel.layers import Embedding
from ..parallel.stages import LayerSplit
from ..parallel.tensor import SequenceGroup, TensorGroup
from .spec import ModelSpec

MicroBatches = Sequence[tuple[Tensor, ...]]  # each is rows [B, 3, T] and, if there are any, their stored states
Flows = dict[str, Tensor]  # between stages: the residual stream, under HIDDEN, and each named stream
HIDDEN = ""


@dataclass(frozen=True)
class StepContext:
    """What the last stage must know before the micro-batches of a global batch arrive."""

    scales: Mapping[Key, float]
    accumulator: LossAccumulator


@dataclass(frozen=True)
class Unit:
    """A part of the model whose weights are filled, gathered and reduced together."""

    name: str  # the prefix of its parameters' names in a checkpoint
    module: nn.Module
    stage: int
    stream: str | None = None  # the encoder that it is part of

    @property
    def owner(self) -> str | None:
        """Name the objective whose parameters these are."""
        return self.name.split(".")[1] if self.name.startswith("objectives.") else None

    @property
    def kind(self) -> str:
        return (
            "layers"
            if isinstance(self.module, Layer)
            else "embed_tokens"
            if self.name == "model.embed_tokens"
            else "other"
        )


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
        self._first_steps = {name: each.step for name, each in spec.joined.items()}
        layer_group = SequenceGroup(**vars(group)) if self.sequence else group
        layers = [number for stage in pipeline.ours for number in split.student[stage]]
        self.model = Llama(config, group, layers, self.first or self.shares_embedding, self.last, layer_group)
        if self.last and not config.tie_embeddings:
            self.lm_head = Embedding(config.vocab_size, config.dim, group)
        self.requires_grad_(not spec.frozen)
        if self.last:
            with torch.device("cpu"):  # an objective may compute with the corpus
                corpus = corpus or Corpus.uniform(config.vocab_size, spec.seq_len)
                context = Context(
                    config, group, spec.seed, corpus=corpus, speed=speed, z_loss=spec.z_loss, init_std=None
                )
                self.objectives = Objectives(spec.objectives, context.beside(spec.streams), self._first_steps)
        tune_layers(self, speed, fp8=spec.precision == "fp8")
        self.encoders: dict[str, EncoderModel] = {}  # no submodules, since `units` names them
        for name, stream in spec.encoders.items():
            layers = [number for stage in pipeline.ours for number in split.encoders[name][stage]]
            self.encoders[name] = encoder = EncoderModel(stream, group, layers, self.first, self.last, layer_group)
            its_speed = speed if stream.trained else speed.model_copy(update={"recompute": "none"})
            tune_layers(encoder, its_speed, fp8=stream.trained and spec.precision == "fp8")
        self.step = 0
        self.round: StepContext | None = None
        self.documents: list[list[AttentionFn]] = []  # for each micro-batch: as it is and, if needed, flipped
        self._upcoming: dict[int, Iterator[list[AttentionFn]]] = {}

    @property
    def head(self) -> Embedding:
        return self.model.embed_tokens if self.spec.model.tie_embeddings else self.lm_head

    def units(self) -> list[Unit]:
        """List every module that has weights, in the order in which a micro-batch first needs them."""
        ours, last_stage = self.pipeline.ours, self.pipeline.stages - 1
        # Each with the prefix of its names, its layers by stage, and its stream.
        llamas: list[tuple[Llama, str, list[range], str | None]] = [
            (encoder, name if name in self.spec.given else f"objectives.{name}", self.split.encoders[name], name)
            for name, encoder in self.encoders.items()
        ]
        llamas.append((self.model, "model", self.split.student, None))
        units = [
            Unit(f"{prefix}.embed_tokens", llama.embed_tokens, ours[0], stream)
            for llama, prefix, _, stream in (llamas[-1], *llamas[:-1])
            if hasattr(llama, "embed_tokens")
        ]
        for stage in ours:
            for llama, prefix, layers, stream in llamas:
                units += [Unit(f"{prefix}.layers.{n}", llama.layers[str(n)], stage, stream) for n in layers[stage]]
                if stage == last_stage and hasattr(llama, "norm"):
                    units.append(Unit(f"{prefix}.norm", llama.norm, stage, stream))
        if self.last:
            units += [Unit(f"objectives.{name}", each, ours[-1]) for name, each in self.objectives.members().items()]
            units += [] if self.spec.model.tie_embeddings else [Unit("lm_head", self.lm_head, ours[-1])]
        return units

    def empty_flows(self, rows: int, device: torch.device) -> Flows:
        """Allocate what passes between two stages for a micro-batch of `rows`."""
        spec, whole = self.spec, (rows, self.spec.seq_len)
        tokens = (rows * spec.seq_len // self.group.size,) if self.sequence else whole
        shapes = {HIDDEN: (*tokens, spec.model.dim)} | {
            name: (*(whole if isinstance(stream, Stored) else tokens), width_of(stream, spec.model))
            for name, stream in spec.streams.items()
        }
        return {name: torch.empty(shape, dtype=spec.dtype, device=device) for name, shape in shapes.items()}

    def received(self, rows: int, device: torch.device) -> tuple[Tensor, ...]:
        """Allocate what every stage but the first receives for a micro-batch of `rows`."""
        ints = torch.empty(rows, 3, self.spec.seq_len, dtype=torch.int32, device=device)
        return self._pack(self.empty_flows(rows, device), ints)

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
        self.step = step
        if not self.last:
            return
        counts = reduced(self.objectives.counts(Batch.unpack(stacked.flatten(0, 1), step)), reduce)
        weights = self.objectives.weights(counts, step)
        for key, count in counts.items():
            accumulator.counts[key] += count
        scales = {key: count and scale * weights[key] / count for key, count in counts.items()}
        self.round = StepContext(scales, accumulator)

    def _documents_in(self, batch: Batch, device: torch.device) -> list[AttentionFn]:
        flips = any(stream.reverse for stream in self.spec.encoders.values())
        return [
            documents_in(each, self.speed.attention, device)
            for each in ([batch, batch.flipped()] if flips else [batch])
        ]

    def forward(self, inputs: tuple[Tensor, ...], stage: int = 0) -> tuple[Tensor, ...] | Tensor:
        """Map what `received` lists to the same or, at the last stage, to the loss. The first takes a micro-batch."""
        rows, flows = self._unpack(inputs, stage)
        output = self.advance(Batch.unpack(rows, self.step), flows, stage)
        return output if isinstance(output, Tensor) else self._pack(output, rows)

    def advance(self, batch: Batch, flows: Flows, stage: int) -> Flows | Tensor:
        """Take the flows through one stage, in the order of `units`. The last stage returns the loss."""
        documents, tokens, streams = next(self._upcoming[stage]), self.model.layer_group, self.spec.streams
        last, shape = stage == self.pipeline.stages - 1, batch.tokens.shape
        embedding = None if stage else self.model.embed_tokens(batch.tokens)
        flows = dict(flows) if embedding is None else flows | self._start(batch, embedding)
        for name, encoder in self.encoders.items():
            layers = self.split.encoders[name][stage]
            flows[name] = encoder.advance(batch, flows[name], documents[encoder.stream.reverse], layers)
            if last:
                flows[name] = encoder.finish(batch, flows[name])
        attention_context = AttentionContext.of(batch.positions, self.spec.model, documents[0])
        taps = {name: stream for name, stream in streams.items() if isinstance(stream, LayerState)}
        trunk = hidden = flows.pop(HIDDEN)
        for number in self.split.student[stage]:
            trunk, hidden = self.model(hidden, attention_context, [number])
            flows |= {name: _tapped(hidden, tap) for name, tap in taps.items() if tap.layer == number + 1}
        if not last:
            return {HIDDEN: hidden} | flows

        assert self.round is not None
        extras = flows | {name: tokens.gather_tokens(flows[name], shape) for name in taps}
        if self.lends_embedding:
            extras["embedding"] = self.model.embed_tokens(batch.tokens) if embedding is None else embedding
        final = self.model.norm(tokens.gather_tokens(hidden, shape))
        trunk = tokens.gather_tokens(trunk, shape) if self.spec.objectives else trunk
        states = States(trunk, final, attention_context, extras)
        loss: Tensor = self.objectives(states, batch, self.head, self.round.scales, self.round.accumulator)
        return loss

    def _start(self, batch: Batch, embedding: Tensor) -> Flows:
        """Begin every flow that does not come with the rows. Until its layer, a layer's state holds the embedding."""
        flows = {HIDDEN: (hidden := self.model.layer_group.scatter_tokens(embedding))}
        for name, stream in self.spec.streams.items():
            if isinstance(stream, LayerState):
                flows[name] = _tapped(hidden, stream)
            elif name in self.encoders:
                owner = name.rpartition(".")[0]
                steps = self.step - self._first_steps.get(owner, 0)
                factor = self.spec.objectives[owner][1].backbone_weight_at(steps) if owner else 1
                flows[name] = self.encoders[name].start(batch, scale_gradient(embedding, factor))
        return flows

    def _pack(self, flows: Flows, rows: Tensor) -> tuple[Tensor, ...]:
        """Join all that has a gradient into one tensor, and send the rest as bytes.

        DeepSpeed wants a gradient for every float tensor, and runs a backward pass of its own for each.
        """
        streams = self.spec.streams
        trained = [flows[HIDDEN], *(flows[name] for name in streams if streams[name].trained)]
        frozen = (flows[name].contiguous().view(torch.uint8) for name in streams if not streams[name].trained)
        return torch.cat(trained, dim=-1) if trained[1:] else trained[0].contiguous(), rows, *frozen

    def _unpack(self, inputs: tuple[Tensor, ...], stage: int) -> tuple[Tensor, Flows]:
        spec, (rows, *frozen) = self.spec, inputs[1:] if stage else inputs
        names = [
            name for name, each in spec.streams.items() if (not each.trained if stage else isinstance(each, Stored))
        ]
        flows = {name: values.view(spec.dtype) for name, values in zip(names, frozen, strict=True)}
        widths = {name: width_of(each, spec.model) for name, each in spec.streams.items() if each.trained}
        if stage:
            parts = inputs[0].split([spec.model.dim, *widths.values()], dim=-1) if widths else inputs[:1]
            flows |= {name: part.contiguous() for name, part in zip([HIDDEN, *widths], parts, strict=True)}
        return rows, flows


def _tapped(hidden: Tensor, stream: LayerState) -> Tensor:
    return hidden if stream.trained else hidden.detach()
