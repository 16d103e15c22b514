"""Runs `foresight bench`."""

import gc
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace

import torch

from data_pipeline.errors import InputError

from ..config.model import PerformanceConfig, Precision
from ..config.section import suggest
from ..engine.backends import resolve_backends
from ..engine.spec import dtype_of
from ..objectives.ntp import NextToken
from ..objectives.registry import Registry
from ..planning.bench.table import LEVELS, SIZES, choose, describe, figures
from ..planning.bench.workloads import Workload, alone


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
                print(f"{level:6}{name:20}{''.join(figures(workload, level, arguments.repeats))}", flush=True)
                gc.collect()


def workload_from(arguments: Namespace) -> Workload:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device: no GPU is visible; use cpu")
    cuda = arguments.device == "cuda" or (arguments.device is None and torch.cuda.is_available())
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    precision: Precision = arguments.precision or ("bf16" if cuda else "fp32")
    model, rows, seq_len = SIZES[arguments.size or ("1.3b" if cuda else "small")]
    resized = {key: value for key in ("layers", "vocab_size") if (value := getattr(arguments, key))}
    model, rows, seq_len = model.model_copy(update=resized), arguments.rows or rows, arguments.seq_len or seq_len
    options = {key: getattr(arguments, key) for key in ("attention", "losses", "recompute", "compile")}
    speed = resolve_backends(PerformanceConfig(**options), device, dtype_of(precision), [model])
    if arguments.horizon >= seq_len:
        raise InputError(f"--horizon: rows have only {seq_len} tokens; lower it")
    return Workload(model, {}, rows, seq_len, device, precision, speed, micro_batches=arguments.micro_batches)
