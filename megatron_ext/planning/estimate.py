"""Estimates a layout's time and memory much faster than a rehearsal, by tracing one of each part and adding up."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from data_pipeline.errors import InputError

from ..config.layout import PipelineLayout
from ..engine.muon import NEWTON_SCHULZ_STEPS
from ..engine.stage import Stage
from ..engine.zero import IN_FLIGHT, ShardedModel
from ..model.batch import Batch
from ..objectives.accumulator import LossAccumulator
from ..parallel.collectives import Group
from ..parallel.mesh import Mesh
from ..parallel.stages import LayerSplit
from ..parallel.tensor import TensorGroup
from .hardware import Hardware
from .job_spec import JobSpec
from .rehearsal import META
from .timeline import PARTS, seconds_by_part
from .tracing import Recorder

Seconds = Any  # a Counter of floats, by part
OPTIMIZER_BYTES = 38  # moved for each parameter: the norm, AdamW, and the rounded copy


class Untraceable(InputError):
    """An objective needs its tensors' values, which meta tensors do not have."""


@dataclass(frozen=True)
class Pass:
    """One micro-batch through one stage of `_sample_split`. Attention is for one document a row."""

    forward: Seconds
    backward: Seconds
    kept: int  # bytes, from the forward to the backward pass
    peak: int  # with the gradients that it makes


@dataclass(frozen=True)
class Sample:
    first: Pass  # of a step, or since the gradients were reduced
    later: Pass  # which adds to gradients that are there
    trained: Counter[str]  # parameters by the kind of unit: `embed_tokens`, `layers` or `other`
    frozen: Counter[str]
    teacher: Counter[str]  # of any frozen encoder
    received: int  # bytes


@dataclass(frozen=True)
class RankMemory:
    """Holds one rank's memory use, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    teacher: int
    working: int  # activations, the losses, and gradients on their way to be reduced

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Estimate:
    job: JobSpec
    seconds: dict[str, float]  # of a step, by part
    ranks: list[RankMemory]  # for each pipeline rank

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_bytes(self) -> int:
        return max(rank.total for rank in self.ranks)

    @property
    def tokens_per_second_per_gpu(self) -> float:
        return self.job.tokens_per_second_per_gpu(self.step_seconds)

    @property
    def gpu_hours(self) -> float:
        return (self.job.tokens or 0) / self.tokens_per_second_per_gpu / 3600


class Estimator:
    """Estimates jobs. Layouts of one model that have the same tensor split share their traces."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._samples: dict[Any, list[Sample]] = {}

    def __call__(self, job: JobSpec) -> Estimate:
        recipe, layout = job.recipe, job.recipe.parallel
        model = repr(replace(job.spec, seed=0)), recipe.speed.model_dump_json()
        key = *model, layout.tp, layout.sequence and layout.tp > 1, layout.device, recipe.train.micro_batch
        if key not in self._samples:
            try:
                self._samples[key] = [_sample(job, self.hardware, n) for n in range(3 + len(job.spec.encoders))]
            except RuntimeError as error:
                if "meta" not in str(error).lower() and "data-independent" not in str(error):
                    raise
                raise Untraceable(
                    f"objectives: {' or '.join(recipe.objectives)} cannot be traced without data, as when it indexes "
                    "by a mask or calls item(), so its time and memory cannot be estimated"
                ) from None
        split = job.cost.split(layout.pipeline, layout.split)
        pipelines = [PipelineLayout(rank, layout.pp, layout.pipeline.v_shaped) for rank in range(layout.pp)]
        ranks = [_Rank(job, self._samples[key], pipeline, split) for pipeline in pipelines]
        return Estimate(job, _step_seconds(ranks, self.hardware), [rank.memory() for rank in ranks])


class _Rank:
    """Models one pipeline rank as a multiple of each sample."""

    def __init__(self, job: JobSpec, samples: list[Sample], pipeline: PipelineLayout, split: LayerSplit) -> None:
        self.job, self.pipeline, self.split, self.layout = job, pipeline, split, job.recipe.parallel
        self.start, self.layer, *self.encoder_layers, self.end = self.samples = samples
        stacks = [split.student, *split.encoders.values()]
        layers, *beside = (sum(len(each[stage]) for stage in pipeline.ours) for each in stacks)
        self.counts = [pipeline.first, layers - pipeline.first - pipeline.last, *beside, pipeline.last]
        self.trained, self.frozen, self.teacher = (
            self._sum([getattr(sample, kind) for sample in samples]) for kind in ("trained", "frozen", "teacher")
        )
        table = (self.start.trained + self.start.frozen)["embed_tokens"]
        for counts in (self.trained, self.frozen):  # one table serves both ends, where they are one rank
            counts["embed_tokens"] = min(counts["embed_tokens"], table)
        # Gradients stay whole from one micro-batch to the next, unless each backward pass reduces them.
        self.accumulates = job.micro_batches > 1 and (self.layout.zero == 1 or self.layout.replicas == 1)

    def seconds(self, direction: str, attention_share: float) -> Seconds:
        """Return one micro-batch's seconds by part, `forward` or `backward`."""
        seconds: Seconds = self._sum([getattr(self._pass(sample), direction) for sample in self.samples])
        seconds["attention"] *= attention_share
        return seconds

    def memory(self) -> RankMemory:
        job, pipeline, dp = self.job, self.pipeline, self.layout.replicas
        size, trained = job.spec.dtype.itemsize, self.trained.total()
        sharded = self.layout.zero == 3 and dp > 1

        def held(counts: Counter[str]) -> int:
            return size * (counts.total() - sharded * counts["layers"] * (dp - 1) // dp)

        layer, end = self._pass(self.layer), self._pass(self.end if pipeline.last else self.layer)
        kept = [(self.split.student, layer.kept)] + [
            (self.split.encoders[name], self._pass(sample).kept)
            for (name, stream), sample in zip(job.spec.encoders.items(), self.encoder_layers, strict=True)
            if stream.trained
        ]
        # DeepSpeed holds what a stage receives, and a copy of it.
        waiting = sum(
            min(job.micro_batches, pipeline.stages - stage)
            * (sum(len(ranges[stage]) * each for ranges, each in kept) + 2 * bool(stage) * self.layer.received)
            for stage in pipeline.ours
        )
        gathered = sharded * size * (self.layer.trained + self.layer.frozen)["layers"]
        in_flight = (dp > 1 and not self.accumulates) * IN_FLIGHT * 4 * self.layer.trained["layers"]
        gradients = 4 * trained if self.accumulates else 4 * trained // dp
        ahead = max(end.peak + gathered, layer.peak - layer.kept + in_flight + 2 * gathered) + waiting - layer.kept
        if job.micro_batches == 1:  # there are no gradients yet when the activations peak
            ahead -= gradients
        behind = self._pass(self.start if pipeline.first else self.layer).peak + in_flight
        if not self.accumulates and dp == 1:
            behind -= 4 * (self.start.trained if pipeline.first else self.layer.trained).total()
        stored = (2 + size) * job.spec.stored_dim
        batch = job.recipe.train.global_batch // dp * job.seq_len * (12 + stored)
        state = (8 if size == 4 else 12) * trained // dp  # in fp32, the weights are their own master copy
        state -= 4 * self.trained["layers"] // dp * (job.recipe.optimizer.name == "muon")  # it has one moment
        working = batch + max(ahead, behind)
        return RankMemory(held(self.trained + self.frozen), gradients, state, held(self.teacher), working)

    def data_traffic(self, hardware: Hardware, forward: float, backward: float) -> float:
        """Return a step's seconds of data-parallel traffic that one micro-batch's passes cannot hide."""
        layout, passes, size = self.layout, self.job.micro_batches, self.job.spec.dtype.itemsize
        if layout.replicas == 1:
            return 0
        ranks = range(0, layout.ranks, layout.pp * layout.tp)
        gather = hardware.collective_seconds("all_gather", 10**12, ranks) / 10**12 * size  # for each parameter
        reduce, trained = gather * 4 / size, self.trained.total()
        # The first bucket to be gathered and the last to be reduced have nothing to hide behind.
        edge = min(trained, self.trained["embed_tokens"] * self.pipeline.first + self.layer.trained["layers"])
        layers = (layout.zero == 3) * (self.trained + self.frozen)["layers"]
        again = (layers + (layout.zero == 3) * self.teacher["layers"]) * gather
        first = max(edge * gather, (trained - (layout.zero == 3) * self.trained["layers"]) * gather + again - forward)
        last = max(edge * reduce, trained * reduce + layers * gather - backward)
        between = max(0, again - forward) + max(0, trained * reduce + layers * gather - backward) * (layout.zero > 1)
        return first + last + (passes - 1) * between

    def _pass(self, sample: Sample) -> Pass:
        return sample.later if self.accumulates else sample.first

    def _sum(self, values: list[Counter[str]]) -> Counter[str]:
        total = Counter[str]()
        for count, each in zip(self.counts, values, strict=True):
            total.update({key: count * value for key, value in each.items()})
        return total


def _step_seconds(ranks: list[_Rank], hardware: Hardware) -> dict[str, float]:
    job, layout = ranks[0].job, ranks[0].layout
    passes, shares = job.micro_batches, job.attention_shares()
    seconds, busy, exposed = dict.fromkeys(PARTS, 0.0), [], []
    for rank in ranks:
        forward, backward = (rank.seconds(direction, float(shares.mean())) for direction in ("forward", "backward"))
        for part in PARTS:
            seconds[part] += passes * (forward[part] + backward[part]) / layout.pp
        busy.append(forward.total() + backward.total())
        exposed.append(rank.data_traffic(hardware, forward.total(), backward.total()))
    seconds["data_parallel_traffic"] = max(exposed)
    most_trained = max(rank.trained.total() for rank in ranks)
    seconds["optimizer"] = hardware.memory_seconds(OPTIMIZER_BYTES * most_trained / layout.replicas)
    if job.recipe.optimizer.name == "muon" and not job.spec.frozen:
        seconds["optimizer"] += _muon_seconds(job, hardware)
    hop = hardware.collective_seconds("send", ranks[0].layer.received, [0, layout.tp]) * (layout.pp > 1)
    seconds["pipeline_traffic"] = 2 * hop * passes * len(layout.pipeline.ours)
    # The busiest rank sets the pace, and the others fill and drain the pipeline, in DualPipeV by half a rank's work.
    filling = (sum(busy) - max(busy)) / len(layout.pipeline.ours)
    seconds["bubble"] = passes * (max(busy) - float(np.mean(busy))) + filling
    # Replicas meet after every micro-batch that they reduce, and otherwise once a step.
    slowest = shares.max(1).sum(-1) if layout.zero > 1 else shares.sum(-1).max(1)
    seconds["slowest_replica"] = seconds["attention"] * max(0, float(slowest.mean() / shares.mean()) / passes - 1)
    return seconds


def _muon_seconds(job: JobSpec, hardware: Hardware) -> float:
    """Price the layers' Newton-Schulz steps, which replicas share by whole matrices and tensor ranks repeat."""
    layout, flops = job.recipe.parallel, list[int]()
    for model in [job.model, *(stream.model for stream in job.spec.encoders.values() if stream.trained)]:
        widths = [model.heads * model.head_size, model.kv_heads * model.head_size] * 2 + [model.ffn_dim] * 3
        shapes = [sorted((model.dim, each)) for each in widths] * model.layers
        flops += [NEWTON_SCHULZ_STEPS * 2 * m**2 * (2 * n + m) for m, n in shapes]
    ours = max(*flops, sum(flops) / layout.pp / layout.replicas)
    return hardware.matmul_seconds(ours, "fp32" if job.spec.precision == "fp32" else "bf16")


def _sample_split(job: JobSpec) -> LayerSplit:
    """Return a pipeline of the embedding and a layer, a layer, a layer of each encoder, and a layer with the losses."""
    names = [None, None, *job.spec.encoders, None]
    encoders = {name: [range(each == name) for each in names] for name in job.spec.encoders}
    return LayerSplit([range(each is None) for each in names], encoders)


def _sample(job: JobSpec, hardware: Hardware, number: int) -> Sample:
    recipe, tp, split = job.recipe, job.recipe.parallel.tp, _sample_split(job)
    pipeline, group = PipelineLayout(number, len(split.student)), TensorGroup(0, tp)
    stage = job.build(pipeline, split, group)
    counts: dict[str, Counter[str]] = {"trained": Counter(), "frozen": Counter(), "teacher": Counter()}
    for unit in stage.units():
        for parameter in unit.module.parameters():
            whose = "trained" if parameter.requires_grad else "teacher" if unit.stream else "frozen"
            counts[whose][unit.kind] += parameter.numel()
    recorder = Recorder(hardware, recipe.speed, lambda _: range(tp))
    recorder.watch(stage)
    ShardedModel(stage, Mesh(META, pipeline, group, Group(), Group(), Group(), None), 1, fill=lambda _: None)
    first, later = (_trace_pass(job, stage, recorder) for _ in range(2))
    received = sum(each.nbytes for each in stage.received(recipe.train.micro_batch, META))
    return Sample(first, later, **counts, received=received)


def _trace_pass(job: JobSpec, stage: Stage, recorder: Recorder) -> Pass:
    layout = job.recipe.parallel.model_copy(update={"dp": 1, "pp": 1})
    rows, streams = stage.received(job.recipe.train.micro_batch, META)[1], stage.spec.streams
    flows, batch = stage.empty_flows(len(rows), META), Batch.unpack(rows, 1)
    for name, values in flows.items():
        values.requires_grad_(streams[name].trained if name in streams else not stage.spec.frozen)

    def seconds() -> Seconds:
        return Counter(seconds_by_part([recorder.finish()], layout, np.ones((1, 1, 1))))

    with recorder:
        stage.begin_step([(rows,)], 1, LossAccumulator())
        recorder.finish()
        recorder.peak = before = recorder.live
        output = stage.advance(batch, flows, stage.pipeline.rank)
        kept, forward = recorder.live - before, seconds()
        if made := [each for each in (output.values() if isinstance(output, dict) else [output]) if each.grad_fn]:
            torch.autograd.backward(made, [torch.empty_like(each) for each in made])
    return Pass(forward, seconds(), kept, recorder.peak - before)
