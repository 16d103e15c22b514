"""Makes the rows of `foresight bench`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch

from data_pipeline.errors import InputError

from ...config.model import LlamaConfig
from ...config.section import suggest
from ...launch.devices import hardware
from ...objectives.chosen import ObjectiveSpecs
from ...objectives.ntp import NextToken
from ...objectives.registry import Registry
from .measure import best_seconds, floor_of, peak_bytes
from .workloads import Workload

LEVELS = ("loss", "stage", "step")
# A shape, and a micro-batch's rows and row length.
SIZES = {
    "small": (LlamaConfig(dim=256, layers=4, heads=4, vocab_size=50_257), 4, 512),
    "1.3b": (LlamaConfig(dim=2048, layers=22, heads=16, vocab_size=50_257), 16, 1024),
    "8b": (LlamaConfig(dim=4096, layers=32, heads=32, kv_heads=8, ffn_dim=14_336, vocab_size=128_256), 1, 8192),
}


def choose(names: str, horizon: int) -> ObjectiveSpecs:
    """Look up the objectives in `names`, which are joined by `+`."""
    registry, chosen = Registry(), {}
    for name in set(names.split("+")) - {NextToken.name}:
        if name not in registry.names:
            raise InputError(f"--objectives: {name} is unknown; {suggest(name, registry.names)}")
        config = registry[name].Config
        settings = {"horizon": horizon} if "horizon" in config.model_fields else {}
        chosen[name] = registry[name], config.model_validate(settings)
    return chosen


def describe(workload: Workload) -> str:
    model, speed, device = workload.model, workload.speed, workload.device
    return (
        f"{model.layers} layers of width {model.dim}, vocabulary {model.vocab_size:,}, {workload.rows} rows of "
        f"{workload.seq_len:,}, {workload.precision}, on {hardware(device)} "
        f"with torch {torch.__version__}; attention by {speed.attention}, "
        f"losses by {speed.losses}{', compiled' * speed.compile}"
    )


def figures(workload: Workload, level: str, repeats: int) -> Iterator[str]:
    plain = replace(workload, speed=workload.speed.model_copy(update={"compile": False, "recompute": "none"}))
    one_pass = Workload.loss_pass if level == "loss" else Workload.stage
    floor = floor_of(one_pass(plain))
    with workload.step() if level == "step" else nullcontext(one_pass(workload)) as work:
        seconds = best_seconds({"work": work, "floor": floor}, workload.device, repeats)
        memory = peak_bytes(work, workload.device)
    passes = workload.micro_batches if level == "step" else 1
    rate = passes * workload.rows * workload.seq_len / seconds["work"]
    tflops = rate * (workload.cost.losses if level == "loss" else workload.cost.total) / 1e12
    yield f"{1000 * seconds['work']:10,.1f}{memory / 1e6:10,.0f}{tflops:10.3g}"
    yield f"{seconds['work'] / (passes * seconds['floor']):9.2f}{rate:11,.0f}"
    yield f"{tflops / workload.speed.peak_tflops:9.0%}" if workload.speed.peak_tflops else ""
