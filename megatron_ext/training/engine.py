"""DeepSpeed's pipeline engine, with ZeRO-1 and AdamW. Everything that relies on DeepSpeed's internals is here."""

import contextlib
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import DualPipeVModule
from deepspeed.runtime.pipe import PipelineModule, ProcessTopology
from torch import nn

from ..checkpoint.boxes import boxes_of
from ..checkpoint.saving import Piece
from ..checkpoint.store import WEIGHT
from ..config.recipe import Optimizer, Train
from ..parallel.layers import placements
from ..parallel.mesh import Mesh
from .stage import MicroBatches, Stage

MOMENTS = ("exp_avg", "exp_avg_sq")


def _pipeline(stage: Stage, mesh: Mesh, spares: nn.ParameterList) -> PipelineModule:
    """One DeepSpeed layer for each stage, since the split is ours."""
    route = mesh.route
    pipeline = (DualPipeVModule if route.folded else PipelineModule)(
        [partial(stage, stage=number) for number in range(route.stages)],
        topology=ProcessTopology(["data", "pipe", "model"], [mesh.replicas, route.ranks, mesh.tensor.size]),
        partition_method="uniform",
    )
    pipeline.stage, pipeline.spares = stage, spares
    table = stage.model.embed_tokens.weight if stage.shares_embedding else None
    pipeline.get_tied_weights_and_groups = lambda: [] if table is None else [(table, mesh.ends_group)]
    for place in placements(pipeline):
        # Without these marks the gradient norm would miss shards, and count the shared table twice.
        place.parameter.tensor_model_parallel = place.sharded  # type: ignore[attr-defined]
        place.parameter.ds_pipe_replicated = place.parameter is table and mesh.last  # type: ignore[attr-defined]
    return pipeline


class Engine:
    def __init__(self, stage: Stage, mesh: Mesh, train: Train, settings: Optimizer) -> None:
        self.stage, self.mesh = stage, mesh
        groups = self._parameter_groups(settings.weight_decay)
        spares = self._spare_parameters(len(groups))
        groups += [{"params": [spare], "copied_on": ""} for spare in spares]
        self.adam: torch.optim.Optimizer
        if stage.speed.optimizer == "apex":
            from apex.optimizers import FusedAdam

            self.adam = FusedAdam(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, adam_w_mode=True)
        else:
            self.adam = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        # We use none of DeepSpeed's own operators. Left alone, it probes for them, and on CPU compiles one for 30 s.
        deepspeed.ops.__compatible_ops__ = {}
        deepspeed.init_distributed(dist.get_backend())
        with contextlib.redirect_stdout(io.StringIO()):
            config = _deepspeed_config(train, sum(parameter.numel() for parameter in stage.parameters()))
            self.deepspeed = deepspeed.initialize(
                model=_pipeline(stage, mesh, spares), optimizer=self.adam, config=config
            )[0]
        # Each group now holds one flat fp32 partition. Adam would create its state late, and a resume needs it now.
        for group in self.adam.param_groups:
            (flat,) = group["params"]
            self.adam.state[flat] = {"step": flat.new_zeros(()), **{key: torch.zeros_like(flat) for key in MOMENTS}}
        self.adam.register_step_pre_hook(self._equalize_copies)
        self.adam.register_step_pre_hook(self._withhold_spike)
        if stage.speed.optimizer == "apex":
            self.adam.register_step_pre_hook(self._count_for_apex)
        if train.precision == "bf16":
            self._accumulate_directly()
        self._limit = math.inf
        self._norm: float | None = None

    def train(self, micro_batches: MicroBatches, lr: float, limit: float = math.inf) -> float:
        """One step. Returns the gradient norm before clipping. If that is over `limit` or not finite, nothing moved."""
        self._limit, self._norm = limit, None
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.stage.expect(micro_batches)
        self.deepspeed.train_batch(zip(micro_batches, repeat(None)))
        return self._agreed_norm()

    def evaluate(self, micro_batches: MicroBatches) -> None:
        self.stage.expect(micro_batches)
        self.deepspeed.eval_batch(zip(micro_batches, repeat(None)), reduce_output=None, bcast_loss=False)

    @property
    def loss_scale(self) -> int:
        """DeepSpeed averages over micro-batches and replicas. Our terms are already divided by their global counts."""
        return int(self.deepspeed.micro_batches) * self.mesh.replicas

    @property
    def updates(self) -> int:
        return int(next(iter(self.adam.state.values()))["step"])

    def pieces(self, copies: bool) -> Iterator[Piece]:
        """Views of this rank's part of what is trained. Without `copies`, each element is on just one rank."""
        for place in placements(self.stage):
            parameter: Any = place.parameter
            is_copy = parameter.ds_pipe_replicated or (not place.sharded and self.mesh.tensor.rank > 0)
            if parameter.requires_grad and (copies or not is_copy) and (fragment := parameter._hp_mapping) is not None:
                (flat,) = self.adam.param_groups[fragment.param_group_index]["params"]
                state = {WEIGHT: flat.data, **{f"{key}/": self.adam.state[flat][key] for key in MOMENTS}}
                for kind, values in state.items():
                    run = values.narrow(0, fragment.hp_fragment_address.start, fragment.hp_fragment_address.numel)
                    for offset, view in boxes_of(
                        run, fragment.lp_fragment_address.start, parameter.shape, place.offset
                    ):
                        yield Piece(kind + place.name, place.full_shape, offset, view)

    def adopt_pieces(self, updates: int) -> None:
        """After `pieces` were overwritten: set Adam's count, and refresh the weights that the model computes with."""
        for state in self.adam.state.values():
            state["step"].fill_(updates)
        self.deepspeed.optimizer.update_lp_params()

    def close(self) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self.deepspeed.destroy()

    def _parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        shared = self.stage.model.embed_tokens.weight if self.stage.shares_embedding else None
        groups = defaultdict(list)
        for place in placements(self.stage):
            if place.parameter.requires_grad:
                copied_on = "ends" if place.parameter is shared else "" if place.sharded else "tensor"
                groups[copied_on, weight_decay if place.parameter.ndim > 1 else 0.0].append(place.parameter)
        return [
            {"params": parameters, "copied_on": copied_on, "weight_decay": decay}
            for (copied_on, decay), parameters in groups.items()
        ]

    def _spare_parameters(self, groups: int) -> nn.ParameterList:
        """In fp32, DeepSpeed reduces the gradient norm once for each group, so all stages need equally many."""
        most = torch.tensor(groups, device=self.mesh.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.mesh.replica_group)
        return nn.ParameterList(torch.zeros(2 * self.mesh.replicas) for _ in range(int(most) - groups))

    def _equalize_copies(self, *_: Any) -> None:
        """Copies of a weight get their gradients from different reductions, whose order of summing can differ.

        That last bit would let them drift apart, so all take the first copy's gradient.
        """
        holders = {"ends": self.mesh.ends_group, "tensor": self.mesh.tensor.processes}
        for group in self.adam.param_groups:
            if group["copied_on"] and dist.get_world_size(holders[group["copied_on"]]) > 1:
                dist.broadcast(group["params"][0].grad, group=holders[group["copied_on"]], group_src=0)

    def _withhold_spike(self, *_: Any) -> None:
        """Adam leaves a parameter without a gradient alone, moments and count included."""
        if self._limit < math.inf and self._agreed_norm() > self._limit:
            for group in self.adam.param_groups:
                group["params"][0].grad = None

    def _count_for_apex(self, *_: Any) -> None:
        """apex counts steps in the group, skipped ones too. We keep the count where PyTorch does."""
        for group in self.adam.param_groups:
            (flat,) = group["params"]
            group["step"] = int(self.adam.state[flat]["step"])
            self.adam.state[flat]["step"] += flat.grad is not None

    def _accumulate_directly(self) -> None:
        """Add each bf16 gradient to the fp32 sum as it arrives, and drop it.

        DeepSpeed would keep all of them, and for every micro-batch zero, add to, widen and add each one.
        """
        zero = self.deepspeed.optimizer

        def add(parameter: Any, group: int, index: int) -> None:
            parameter._hp_grad = zero.fp32_groups_gradients[group][index]
            parameter._hp_grad.view_as(parameter).add_(parameter.grad)
            zero.fp32_groups_has_gradients[group][index], parameter.grad = True, None

        for group, parameters in enumerate(zero.bf16_groups):
            for index, parameter in enumerate(parameters):
                parameter.register_post_accumulate_grad_hook(partial(add, group=group, index=index))

    def _agreed_norm(self) -> float:
        """Replicas may differ in its last bit, and must not differ on whether to skip."""
        if self._norm is None:
            norm = torch.tensor(float(self.deepspeed.optimizer._global_grad_norm), device=self.mesh.device)
            if self.mesh.replicas > 1:
                dist.all_reduce(norm, dist.ReduceOp.MAX, self.mesh.data_group)
            self._norm = float(norm)
        return self._norm


def _deepspeed_config(train: Train, parameters: int) -> dict[str, Any]:
    return {
        "train_batch_size": train.global_batch,
        "train_micro_batch_size_per_gpu": train.micro_batch,
        "gradient_clipping": train.clip or 0.0,
        # Even at dp 1: without ZeRO, DeepSpeed clips wrongly under a pipeline.
        "zero_optimization": {"stage": 1, "reduce_bucket_size": min(parameters, 10**8)},
        "bf16": {"enabled": train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device at every micro-batch
    }
