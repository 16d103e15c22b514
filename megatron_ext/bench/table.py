"""`foresight bench`."""

import gc
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

import torch

from data_pipeline.errors import InputError

from ..config.section import suggest
from ..devices import hardware
from ..engine.backends import settled
from ..engine.spec import Precision
from ..model.config import LlamaConfig, Speed
from ..objectives.combined import Chosen
from ..objectives.ntp import NextToken
from ..objectives.registry import Registry
from .measure import Work, best_seconds, floor_of, peak_bytes
from .workloads import Workload, alone

LEVELS = ("loss", "stage", "step")
# A shape, and a micro-batch's rows and row length.
SIZES = {
    "small": (LlamaConfig(dim=256, layers=4, heads=4, vocab_size=50_257), 4, 512),
    "1.3b": (LlamaConfig(dim=2048, layers=22, heads=16, vocab_size=50_257), 16, 1024),
    "8b": (LlamaConfig(dim=4096, layers=32, heads=32, kv_heads=8, ffn_dim=14_336, vocab_size=128_256), 1, 8192),
}


def bench(arguments: Namespace) -> None:
    if unknown := set(arguments.levels) - set(LEVELS):
        raise InputError(f"{min(unknown)} is no level; {suggest(min(unknown), LEVELS)}")
    base, levels = workload_from(arguments), arguments.levels or LEVELS
    names = arguments.objectives.split(",") if arguments.objectives else [NextToken.name, *Registry().names]
    workloads = {name: replace(base, chosen=choose(name, arguments.horizon)) for name in names}
    print(describe(base))
    print(f"{'':6}{'objective':20}{'ms':>10}{'peak MB':>10}{'TFLOP/s':>10}{'x floor':>9}{'tokens/s':>11}{'of peak':>9}")
    with alone(base.device) if "step" in levels else nullcontext():
        for level in levels:
            for name, workload in workloads.items():
                print(f"{level:6}{name:20}{''.join(_figures(workload, level, arguments.repeats))}", flush=True)
                gc.collect()


def workload_from(arguments: Namespace) -> Workload:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device: no GPU is visible; use cpu")
    cuda = arguments.device == "cuda" or (arguments.device is None and torch.cuda.is_available())
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    precision: Precision = arguments.precision or ("bf16" if cuda else "fp32")
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    model, rows, seq_len = SIZES[arguments.size or ("1.3b" if cuda else "small")]
    model = model.model_copy(
        update={key: value for key in ("layers", "vocab_size") if (value := getattr(arguments, key))}
    )
    speed = Speed(**{key: getattr(arguments, key) for key in ("attention", "losses", "recompute", "compile")})
    rows, seq_len, speed = arguments.rows or rows, arguments.seq_len or seq_len, settled(speed, device, dtype, [model])
    if arguments.horizon >= seq_len:
        raise InputError(f"--horizon: rows have only {seq_len} tokens; lower it")
    return Workload(model, {}, rows, seq_len, device, precision, speed, micro_batches=arguments.micro_batches)


def choose(names: str, horizon: int) -> Chosen:
    """Names joined by `+`."""
    registry, chosen = Registry(), {}
    for name in set(names.split("+")) - {NextToken.name}:
        if name not in registry.names:
            raise InputError(f"--objectives: {name} is unknown; {suggest(name, registry.names)}")
        config = registry[name].Config
        chosen[name] = (
            registry[name],
            config.model_validate({"horizon": horizon} if "horizon" in config.model_fields else {}),
        )
    return chosen


def describe(workload: Workload) -> str:
    model, speed, device = workload.model, workload.speed, workload.device
    return (
        f"{model.layers} layers of width {model.dim}, vocabulary {model.vocab_size:,}, {workload.rows} rows of "
        f"{workload.seq_len:,}, {workload.precision}, on {hardware(device)} "
        f"with torch {torch.__version__}; attention by {speed.attention}, "
        f"losses by {speed.losses}{', compiled' * speed.compile}"
    )


def _work(workload: Workload, level: str) -> AbstractContextManager[Work]:
    if level == "step":
        return workload.step()
    return nullcontext(workload.loss_pass() if level == "loss" else workload.stage())


def _figures(workload: Workload, level: str, repeats: int) -> Iterator[str]:
    plain = replace(workload, speed=workload.speed.model_copy(update={"compile": False, "recompute": "none"}))
    with ExitStack() as held:
        floor = floor_of(plain.loss_pass() if level == "loss" else plain.stage())
        work = held.enter_context(_work(workload, level))
        seconds = best_seconds({"work": work, "floor": floor}, workload.device, repeats)
        memory = peak_bytes(work, workload.device)
    passes = workload.micro_batches if level == "step" else 1
    rate = passes * workload.rows * workload.seq_len / seconds["work"]
    tflops = rate * (workload.cost.losses if level == "loss" else workload.cost.total) / 1e12
    yield f"{1000 * seconds['work']:10,.1f}{memory / 1e6:10,.0f}{tflops:10.3g}"
    yield f"{seconds['work'] / (passes * seconds['floor']):9.2f}{rate:11,.0f}"
    yield f"{tflops / workload.speed.peak_tflops:9.0%}" if workload.speed.peak_tflops else ""
