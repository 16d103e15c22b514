"""The loss pass, one pipeline stage and a whole step, on random tokens and random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..model.attention import Geometry
from ..model.batch import NO_LABEL, Batch, ahead
from ..model.config import LlamaConfig, Speed
from ..model.documents import documents_in
from ..objectives.base import Context, Corpus, States
from ..objectives.combined import Chosen
from ..objectives.cost import cost_of
from ..objectives.tally import Tally
from ..parallel.stages import Cost, Route, Split
from ..parallel.tensor import TensorGroup
from ..training.stage import Stage
from .measure import Work


@dataclass(frozen=True)
class Workload:
    model: LlamaConfig
    chosen: Chosen
    rows: int
    seq_len: int
    device: torch.device
    dtype: torch.dtype
    speed: Speed
    online_teacher: bool = True  # where an objective reads one; it has the model's shape
    micro_batches: int = 1  # of a whole step

    @property
    def reads_teacher(self) -> bool:
        return any("teacher" in kind.reads for kind, _ in self.chosen.values())

    @property
    def cost(self) -> Cost:
        return cost_of(
            self.model, self.chosen, self.seq_len, self.model if self.reads_teacher and self.online_teacher else None
        )

    def batch(self) -> Batch:
        """Each row is one document, as the FLOP convention and a plain causal model have it."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.model.vocab_size, (self.rows, self.seq_len), generator=generator).to(self.device)
        positions = torch.arange(self.seq_len, device=self.device).expand_as(tokens)
        return Batch(tokens, positions, torch.where(ahead(positions, 1) > 0, ahead(tokens, 1), NO_LABEL), 1)

    def build(self, route: Route, split: Split) -> Stage:
        corpus, width = Corpus.uniform(self.model.vocab_size, self.seq_len), self.model.dim * self.reads_teacher
        context = Context(self.model, TensorGroup(), 0, width, corpus, self.speed)
        stage = Stage(context, self.chosen, route, split, self.device)
        modules: list[nn.Module] = [stage]
        if self.cost.teacher_layers:
            modules.append(stage.add_teacher(self.model, None).model)
        for module in modules:
            for matrix in (parameter for parameter in module.parameters() if parameter.ndim == 2):
                nn.init.normal_(matrix, std=0.02)
            module.to(self.dtype)
        if stage.last:
            stage.begin_round([(self.batch().pack(),)], 1, Tally())
        return stage

    def states(self) -> Tensor:
        return torch.randn(self.rows, self.seq_len, self.model.dim, device=self.device, dtype=self.dtype)

    def loss_pass(self) -> Work:
        """The head and the objectives, forward and backward, from the last layer's states."""
        stage, batch = self.build(Route(), Split([range(0)], [range(0)])), self.batch()
        trunk, final, embedding = inputs = [self.states().requires_grad_() for _ in range(3)]
        documents = documents_in(batch.positions.cpu(), self.speed.attention, self.device)
        extras = {"embedding": embedding, "teacher": self.states()}
        states = States(trunk, final, Geometry.of(batch.positions, self.model, documents), extras)

        def work() -> None:
            assert stage.round is not None
            stage.objectives(states, batch, stage.head, stage.round.scales, Tally()).backward()
            for tensor in (*inputs, *stage.parameters()):
                tensor.grad = None

        return work

    def stage(self, route: Route | None = None) -> Work:
        """One micro-batch, forward and backward, through one rank of a pipeline: by default, of one stage."""
        route = route or Route()
        stage = self.build(route, self.cost.split(route))
        micro_batch = self._micro_batch(carrying=self.reads_teacher and not (route.first and self.online_teacher))
        inputs = micro_batch if route.first else (self.states().requires_grad_(), *micro_batch)
        upstream = None if route.last else self.states()

        def work() -> None:
            stage.expect([micro_batch])
            outputs = stage(inputs, route.rank)
            (outputs if route.last else outputs[0]).backward(upstream)
            stage.zero_grad()

        return work

    @contextmanager
    def step(self) -> Iterator[Work]:
        """Through DeepSpeed, with clipping and AdamW. The process must have joined a group of its own: see `alone`."""
        from ..config.recipe import Optimizer, Train
        from ..parallel.mesh import Mesh
        from ..training.engine import Engine

        stage = self.build(Route(), self.cost.split(Route()))
        batches = [self._micro_batch(carrying=self.reads_teacher and not self.online_teacher)] * self.micro_batches
        sizes = {"global_batch": self.rows * self.micro_batches, "micro_batch": self.rows}
        train = Train.model_validate(sizes | {"precision": "bf16" if self.dtype == torch.bfloat16 else "fp32"})
        engine = Engine(stage, Mesh.create(1, 1, 1, self.device), train, Optimizer())

        def work() -> None:
            stage.begin_round(batches, 1, Tally(), engine.loss_scale)
            engine.train(batches, lr=1e-6)

        try:
            yield work
        finally:
            engine.close()

    def _micro_batch(self, carrying: bool) -> tuple[Tensor, ...]:
        return self.batch().pack(), *([self.states().view(torch.uint8)] if carrying else [])


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """This process as a job of one rank."""
    from ..training.world import Place, join

    with tempfile.TemporaryDirectory() as folder:
        join(Place(0, 0, 1, f"file://{folder}/rendezvous"), device.type)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()
