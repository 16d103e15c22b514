"""DeepSpeed's pipeline engine around a stage. Everything that relies on DeepSpeed's internals is here."""

import contextlib
import io
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import torch.distributed as dist

from ..config.recipe import Optimizer, Train
from ..objectives.accumulator import LossAccumulator
from ..parallel.mesh import Mesh
from .optimizer import ShardedOptimizer
from .stage import MicroBatches, Stage, Unit
from .zero import ShardedModel


class Engine:
    """DeepSpeed runs the schedule and sends the activations. It sees no parameters: `ShardedModel` owns those."""

    def __init__(
        self, stage: Stage, mesh: Mesh, train: Train, settings: Optimizer, zero: int, fill: Callable[[Unit], None]
    ) -> None:
        # DeepSpeed reads the environment as it loads, which joining the ranks has set by now.
        import deepspeed
        from deepspeed.pipe import DualPipeVModule
        from deepspeed.runtime.pipe import PipelineModule, ProcessTopology, schedule

        self.stage, self.mesh = stage, mesh
        self.model = ShardedModel(stage, mesh, zero, fill)
        self.optimizer = ShardedOptimizer(self.model, settings, train.clip)
        # We use none of DeepSpeed's own operators. Left alone, it probes for them, and on CPU compiles one for 30 s.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed(dist.get_backend())
        layout, sizes = mesh.pipeline, [mesh.data.size, mesh.pipeline.ranks, mesh.tensor.size]
        layers = [partial(stage, stage=number) for number in range(layout.stages)]  # one each: the split is ours
        config = {
            "train_batch_size": train.global_batch,
            "train_micro_batch_size_per_gpu": train.micro_batch,
            "gradient_clipping": 0.0,  # it defaults to 1, and without its own ZeRO it clips wrongly under a pipeline
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
            "timers": {"throughput": {"enabled": False}},  # it would wait for the device at every micro-batch
        }
        with contextlib.redirect_stdout(io.StringIO()):
            module = (DualPipeVModule if layout.v_shaped else PipelineModule)(
                layers, topology=ProcessTopology(["data", "pipe", "model"], sizes), partition_method="uniform"
            )
            engine = deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        self.deepspeed, self._backward_passes = engine, Counter[int]()
        engine.device = mesh.device
        engine.pipeline_enable_backward_allreduce = False
        backward = partial(self._backward, engine._INSTRUCTION_MAP[schedule.BackwardPass])
        engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {schedule.BackwardPass: backward}
        # The shapes are known, so they need not be sent. Nor need the loss, which the accumulator sums by term.
        engine._send_tensor_meta = engine._aggregate_total_loss = lambda *_: None
        engine._recv_tensor_meta = lambda _: stage.received(train.micro_batch, mesh.device)

    def train(
        self, micro_batches: MicroBatches, step: int, accumulator: LossAccumulator, lr: float, limit: float = math.inf
    ) -> float:
        """Take one step, and return the gradient's norm before clipping.

        If that is over `limit` or not finite, the weights are not updated.
        """
        self.optimizer.lr, self.optimizer.max_norm = lr, limit
        self._backward_passes.clear()
        # DeepSpeed averages over the micro-batches, and our terms are already divided by their global counts.
        self.stage.train().begin_step(micro_batches, step, accumulator, len(micro_batches), self.mesh.data.reduce_)
        self.deepspeed.train_batch(zip(micro_batches, repeat(None)))
        return self.optimizer.norm

    def evaluate(self, micro_batches: MicroBatches, step: int, accumulator: LossAccumulator) -> None:
        self.stage.eval().begin_step(micro_batches, step, accumulator, 1, self.mesh.data.reduce_)
        self.deepspeed.eval_batch(zip(micro_batches, repeat(None)), reduce_output=None, bcast_loss=False)

    def close(self) -> None:
        """Break the cycles that run through autograd, where Python's collector cannot see them."""
        self.deepspeed.loss = self.deepspeed.pipe_buffers = None
        for bucket in self.model.buckets:
            bucket.close()
        with contextlib.redirect_stdout(io.StringIO()):
            self.deepspeed.destroy()

    def _backward(self, instruction: Callable[..., None], engine: Any, **arguments: int) -> None:
        stage = self.mesh.pipeline.ours[arguments.get("phase", 0)]
        self._backward_passes[stage] += 1
        self.model.begin_backward(stage, last=self._backward_passes[stage] == engine.micro_batches)
        instruction(engine, **arguments)
        self.model.end_backward()
