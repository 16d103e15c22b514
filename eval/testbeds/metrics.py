"""Computes a model's `task/...` metrics on a testbed's held-out problems, whenever it is validated."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.atomic import write_file
from data_pipeline.testbeds import Manhattan, Testbed, testbed_of
from data_pipeline.testbeds.base import Example
from megatron_ext.checkpoint.store import WEIGHT
from megatron_ext.model.llama import Llama
from megatron_ext.objectives.base import Context, Drafter
from megatron_ext.objectives.registry import chosen_objectives
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.runs.history import read_history
from megatron_ext.training.loop import Callback
from megatron_ext.training.run import Run
from megatron_ext.training.trainer import Metrics, Trainer

from ..generation.loading import Network
from ..generation.predicting import load_predictor
from ..scores import STREET_MAP
from . import puzzles, rides
from .predictors import ModelPredictor, Predictor, RecurrentPredictor

BATCH_SIZE = 250  # problems
CONVERGED = 0.9  # the share of samples that must be coherent
MEASURES: dict[str, Callable[..., puzzles.Figures]] = {
    "path_star": puzzles.path_star,
    "a5": puzzles.a5,
    "countdown": puzzles.countdown,
    "siblings": puzzles.siblings,
    "manhattan": rides.manhattan,
}


def _batches(testbed: Testbed) -> Iterator[tuple[list[Example], int]]:
    examples = list(testbed.examples(held_out=True))
    return ((examples[start : start + BATCH_SIZE], start) for start in range(0, len(examples), BATCH_SIZE))


def measure(predictor: Predictor, testbed: Any, **options: Any) -> dict[str, float]:
    figures = defaultdict(list)
    for examples, seed in _batches(testbed):
        for name, value in MEASURES[testbed.name](predictor, testbed, examples, seed, **options):
            figures[name].append(value)
    return {f"task/{name}": fmean(values) for name, values in figures.items()}


def convergence(metrics: Mapping[str, float], earlier: Mapping[str, float], step: int) -> dict[str, float]:
    """Return the step of the first validation with enough coherent samples, once there has been one."""
    first = earlier.get("task/steps_to_converge") or step * (metrics.get("task/coherent", 0) >= CONVERGED)
    return {"task/steps_to_converge": first} if first else {}


@torch.inference_mode()
def task_metrics(
    run: Run,
    testbed: Testbed,
    weights: Mapping[str, Tensor],
    step: int,
    earlier: Mapping[str, float],
    device: torch.device,
) -> dict[str, float]:
    """Evaluate the weights on the testbed. `earlier` holds the metrics of the previous validation."""
    network = _network(run, weights, device)
    capacity = max(2 * testbed.seq_len, getattr(testbed, "test_length", 0))
    metrics = measure(predictor := ModelPredictor(network, testbed, capacity), testbed)
    if "task/transformer" in metrics and network.drafter:
        metrics |= measure(RecurrentPredictor(network, testbed, 1), testbed, name="rnn")
    metrics |= convergence(metrics, earlier, step)
    if isinstance(testbed, Manhattan) and step == run.last_step:
        from .street_map import implied_map

        batches = (rides.sampled_rides(predictor, testbed, examples, seed) for examples, seed in _batches(testbed))
        run.directory.scores.mkdir(exist_ok=True)
        street_map = implied_map(testbed.graph, list(chain(*batches)))
        write_file(run.directory.scores / STREET_MAP, street_map.model_dump_json().encode())
    return metrics


def _network(run: Run, weights: Mapping[str, Tensor], device: torch.device) -> Network:
    def load(module: Any, prefix: str) -> Any:
        module.load_state_dict(
            {name: weights[f"{prefix}.{name}"] for name, _ in module.named_parameters()}, strict=False
        )
        return module.to(device).eval()

    llama, recurrent = load(Llama(run.model, TensorGroup()), "model"), None
    chosen = chosen_objectives(run.recipe.objectives, run.recipe.plugins)
    for name, (kind, config) in chosen.items():
        if issubclass(kind, Drafter) and not kind.attends:
            drafter = kind(config, Context(run.model))
            if drafter.longest_draft is None:
                recurrent = load(drafter, f"objectives.{name}")
    head = weights.get("lm_head.weight", llama.embed_tokens.weight).to(device)
    return Network(llama, head, recurrent, predict=load_predictor(chosen, llama, run.tokenizer.eos, load))


class TestbedCallback(Callback):
    def on_start(self, trainer: Trainer) -> None:
        sources, reverse = trainer.run.mixture.sources, trainer.run.recipe.data.reverse
        self.testbed = testbed_of(sources[0].dataset) if len(sources) == 1 and not reverse else None

    def after_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        """Gather the weights on rank 0, since a testbed's model is small, and evaluate there."""
        if self.testbed is None:
            return
        shards = [each for each in trainer.shards() if each.name.startswith(WEIGHT)]
        gathered: list[Any] | None = None if dist.get_rank() else [None] * dist.get_world_size()
        dist.gather_object([replace(each, values=each.values.to("cpu", copy=True)) for each in shards], gathered)
        if gathered is None:
            return
        weights: dict[str, torch.Tensor] = {}
        for shard in (each for rank in gathered for each in rank):
            extents = zip(shard.offset, shard.values.shape, strict=True)
            box = tuple(slice(start, start + size) for start, size in extents)
            weights.setdefault(shard.name.removeprefix(WEIGHT), torch.empty(shard.full_shape))[box] = shard.values
        lines = read_history(trainer.run.directory.metrics, containing=b'"task/')
        metrics |= task_metrics(trainer.run, self.testbed, weights, trainer.step, [{}, *lines][-1], trainer.mesh.device)
