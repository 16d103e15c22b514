"""The loss pass, one pipeline stage and a whole step, on random tokens and random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...config.layout import PipelineLayout
from ...config.model import LlamaConfig, PerformanceConfig, Precision
from ...engine.spec import ModelSpec
from ...engine.stage import Stage
from ...model.attention import AttentionContext
from ...model.batch import NO_LABEL, Batch, ahead
from ...model.streams import width_of
from ...objectives.accumulator import LossAccumulator
from ...objectives.base import States
from ...objectives.chosen import ObjectiveSpecs, given_streams, reads_teacher
from ...parallel.mesh import Mesh
from ...parallel.stages import FlopCounts, LayerSplit
from ...parallel.tensor import TensorGroup
from .measure import Work

if TYPE_CHECKING:
    from ...engine.pipeline import Engine


@dataclass(frozen=True)
class Workload:
    model: LlamaConfig
    chosen: ObjectiveSpecs
    rows: int
    seq_len: int
    device: torch.device
    precision: Precision
    speed: PerformanceConfig
    online_teacher: bool = True  # where an objective reads one; it has the model's shape
    micro_batches: int = 1  # of a whole step

    @property
    def spec(self) -> ModelSpec:
        teacher = self.model if reads_teacher(self.chosen) else None
        given = given_streams(teacher, stored=not self.online_teacher)
        return ModelSpec(self.model, self.chosen, self.seq_len, self.precision, given=given)

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def cost(self) -> FlopCounts:
        return self.spec.cost

    def batch(self) -> Batch:
        """Draw random rows of one document each, as the FLOP convention and a plain causal model assume."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.model.vocab_size, (self.rows, self.seq_len), generator=generator).to(self.device)
        positions = torch.arange(self.seq_len, device=self.device).expand_as(tokens)
        return Batch(tokens, positions, torch.where(ahead(positions, 1) > 0, ahead(tokens, 1), NO_LABEL), 1)

    def build(self, pipeline: PipelineLayout, split: LayerSplit) -> Stage:
        with self.device:
            stage = Stage(self.spec, self.speed, pipeline, split, TensorGroup())
        for unit in stage.units():
            for parameter in unit.module.parameters():
                if parameter.ndim == 2:
                    nn.init.normal_(parameter, std=0.02)
            unit.module.to(self.device, self.dtype)
        stage.begin_step([(self.batch().pack(),)], 1, LossAccumulator())
        return stage

    def states(self, width: int | None = None) -> Tensor:
        return torch.randn(self.rows, self.seq_len, width or self.model.dim, device=self.device, dtype=self.dtype)

    def loss_pass(self) -> Work:
        """Return work that runs the head and the objectives, forward and backward, from the last layer's states."""
        no_layers = LayerSplit([range(0)], {name: [range(0)] for name in self.spec.encoders})
        stage, batch = self.build(PipelineLayout(), no_layers), self.batch()
        trunk, final, embedding = inputs = [self.states().requires_grad_() for _ in range(3)]
        documents, extras = stage.documents[0][0], {"embedding": embedding}
        for name, stream in self.spec.streams.items():
            inputs.append(self.states(width_of(stream, self.model)).requires_grad_(stream.trained))
            extras[name] = inputs[-1]
        states = States(trunk, final, AttentionContext.of(batch.positions, self.model, documents), extras)

        def work() -> None:
            assert stage.round is not None
            stage.objectives(states, batch, stage.head, stage.round.scales, LossAccumulator()).backward()
            for tensor in (*inputs, *stage.parameters()):
                tensor.grad = None

        return work

    def stage(self, pipeline: PipelineLayout | None = None, split: LayerSplit | None = None) -> Work:
        """Return work that runs a micro-batch forward and backward on one pipeline rank, by default the only one."""
        pipeline = pipeline or PipelineLayout()
        stage = self.build(pipeline, split or self.cost.split(pipeline))
        micro_batch, (joined, _, *frozen) = self._micro_batch(), stage.received(self.rows, self.device)
        frozen = [each.view(self.dtype).normal_().view(torch.uint8) for each in frozen]
        inputs = micro_batch if pipeline.first else (joined.normal_().requires_grad_(), micro_batch[0], *frozen)
        upstream = None if pipeline.last else torch.randn_like(joined)

        def work() -> None:
            stage.begin_step([micro_batch], 1, LossAccumulator())
            outputs = stage(inputs, pipeline.rank)
            (outputs if pipeline.last else outputs[0]).backward(upstream)
            for module in (stage, *stage.encoders.values()):
                module.zero_grad()

        return work

    def engine(self) -> "Engine":
        """Build the engine. The process must have joined a group of its own: see `alone`."""
        from ...config.recipe import Optimizer, Parallel, Train
        from ...engine.pipeline import Engine

        stage = self.build(PipelineLayout(), self.cost.split(PipelineLayout()))
        train = Train(global_batch=self.rows * self.micro_batches, micro_batch=self.rows, precision=self.precision)
        return Engine(stage, Mesh.create(Parallel(), self.device), train, Optimizer(), 1, fill=lambda _: None)

    @contextmanager
    def step(self) -> Iterator[Work]:
        """Yield work that takes one optimizer step through DeepSpeed, with clipping and AdamW."""
        engine = self.engine()
        batches = [self._micro_batch()] * self.micro_batches
        try:
            yield lambda: engine.train(batches, 1, LossAccumulator(), lr=1e-6)
        finally:
            engine.close()

    def _micro_batch(self) -> tuple[Tensor, ...]:
        return self.batch().pack(), *([self.states().view(torch.uint8)] if self.spec.stored_dim else [])


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """Run this process as a job of one rank."""
    from ...launch.world import RankInfo, join  # which needs the trainer's libraries

    with tempfile.TemporaryDirectory() as folder:
        join(RankInfo(0, 0, 1, f"file://{folder}/rendezvous"), device.type)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()
