"""Whole optimizer steps at the 8B model's width on real GPUs: tokens a second and memory, beside the estimates.

torchrun --nproc-per-node N benchmarks/gpu_speed.py [--table FILE] [--torchtitan | --as-one-of 256]

Fewer than 4 GPUs take 8 layers each. With --as-one-of, one GPU does all that a rank of the full job does, but its
collectives go to PyTorch's fake process group: that measures compute and memory at full size, and no traffic.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.engine.backends import resolve_backends
from megatron_ext.engine.stage import Stage
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.launch.world import given_rank, join
from megatron_ext.model.batch import NO_LABEL, Batch, ahead
from megatron_ext.objectives.accumulator import LossAccumulator
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.planning.job_spec import JobSpec
from megatron_ext.planning.rehearsal import as_one_rank_of
from megatron_ext.planning.timeline import DOCUMENT_SIGMA, MEDIAN_DOCUMENT

SEQ_LEN, VOCABULARY, ROWS, STEPS = 8192, 128_256, 2, 5  # rows for each GPU, as at 256 GPUs
NOT_COMPUTE = ("data_parallel_traffic", "slowest_replica")


def random_rows(device, whole_rows, generator):
    lengths = generator.lognormal(np.log(MEDIAN_DOCUMENT), DOCUMENT_SIGMA, 200).astype(int) + 1
    starts = torch.zeros(ROWS * SEQ_LEN, dtype=torch.bool)
    starts[[] if whole_rows else [end for end in lengths.cumsum() if end < len(starts)]] = True
    columns = torch.arange(SEQ_LEN)
    positions = (columns - (columns * starts.view(ROWS, -1)).cummax(1).values).to(device)
    tokens = torch.randint(VOCABULARY, positions.shape, device=device)
    return Batch(tokens, positions, torch.where(ahead(positions, 1) > 0, ahead(tokens, 1), NO_LABEL)).pack()


def timed(step, device, whole_rows=True):
    """Return tokens a second for each GPU, from the median step after two that warm up."""
    generator, seconds = np.random.default_rng(dist.get_rank()), []
    for _ in range(2 + STEPS):
        rows = random_rows(device, whole_rows, generator)
        torch.cuda.synchronize()
        began = time.perf_counter()
        step(rows)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return ROWS * SEQ_LEN / statistics.median(seconds[2:])


def start_estimate(words, table):
    """In a process of its own, since this one has its process group."""
    command = [sys.executable, "-m", "megatron_ext", "rehearse", *words, "--gpu", table, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def ours(words, device, arguments):
    from megatron_ext.engine.pipeline import Engine

    job = JobSpec.of(recipe := load_recipe(words[0], words[1:]))
    spec, mesh = job.spec, Mesh.create(recipe.parallel, device)
    speed = resolve_backends(recipe.speed, device, spec.dtype, [spec.model])
    tables = ["h100", *filter(None, [arguments.table])] if dist.get_rank() == 0 else []
    estimates = {table: start_estimate([*words, f"speed.attention={speed.attention}"], table) for table in tables}

    def fill(unit):
        for matrix in (each for each in unit.module.parameters() if each.ndim == 2):
            matrix.data = torch.empty_like(matrix, device=device).normal_(std=0.02)

    torch.manual_seed(0)
    stage = Stage(spec, speed, mesh.pipeline, spec.cost.split(mesh.pipeline), mesh.tensor)
    engine = Engine(stage, mesh, recipe.train, recipe.optimizer, recipe.parallel.zero, fill)

    def step(rows):
        engine.train([(row,) for row in rows.split(1)], 1, accumulator := LossAccumulator(), lr=1e-6)
        loss = accumulator.metrics(dict.fromkeys(accumulator.counts, 1), mesh.data.reduce_)["loss"]
        assert 1 < loss < 100, "a GPU multiplies zeros and NaNs faster than real numbers"

    torch.cuda.reset_peak_memory_stats()
    rates = timed(step, device), timed(step, device, whole_rows=False)
    if dist.get_rank() == 0:
        print(f"  {' '.join(words)}, attention by {speed.attention}")
        memory = (
            f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB ({torch.cuda.max_memory_reserved() / 1e9:.1f} reserved)"
        )
        print(f"    measured: {rates[0]:,.0f} at one document a row, {rates[1]:,.0f} on web text, {memory}")
    for table, process in estimates.items():
        figures = json.loads(process.communicate()[0])
        left_out = NOT_COMPUTE if arguments.as_one_of else ()
        web = sum(seconds for part, seconds in figures["seconds"].items() if part not in left_out)
        whole = ROWS * SEQ_LEN / figures["at_one_document_a_row"] - sum(
            figures["seconds"][part] for part in left_out[:1]
        )
        rates = [ROWS * SEQ_LEN / seconds for seconds in (whole, web)]
        print(
            f"    estimated by {table}: {rates[0]:,.0f}, {rates[1]:,.0f}, {figures['peak_memory_gb']:.1f} GB",
            flush=True,
        )
    engine.close()


def torchtitan(layers, device):
    """Its 0.2 series, with its own compilation, FSDP and loss, and no recomputation: its fastest in bf16."""
    from torch.distributed.device_mesh import init_device_mesh
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.config import JobConfig
    from torchtitan.models.llama3 import Transformer, llama3_args
    from torchtitan.models.llama3.infra.parallelize import apply_compile, apply_fsdp

    shape = llama3_args["8B"]
    shape.n_layers, shape.max_seq_len, shape.vocab_size = layers, SEQ_LEN, VOCABULARY
    with torch.device("meta"):
        model = Transformer(shape)
    apply_compile(model, JobConfig().compile)
    apply_fsdp(model, init_device_mesh("cuda", (dist.get_world_size(),)), torch.bfloat16, torch.float32, False)
    with torch.no_grad():
        model.to_empty(device=device).init_weights()
    adam, loss = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), torch.compile(cross_entropy_loss)

    def step(rows):
        for row in rows.long().split(1):
            (loss(model(row[:, 0]), row[:, 2].clamp(min=0)) / (ROWS * SEQ_LEN)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        adam.step()
        adam.zero_grad()

    rate = timed(step, device)
    if dist.get_rank() == 0:
        memory = torch.cuda.max_memory_allocated() / 1e9
        print(f"  torchtitan, {layers} layers\n    measured: {rate:,.0f} at one document a row, {memory:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", help="a measured table of constants, to estimate with beside the shipped one")
    parser.add_argument("--torchtitan", action="store_true")
    parser.add_argument("--as-one-of", type=int, metavar="GPUS")
    arguments = parser.parse_args()
    device = torch.device("cuda", 0) if arguments.as_one_of else join(given_rank(os.environ), "cuda")
    ranks = arguments.as_one_of or dist.get_world_size()
    layers = min(32, 8 * ranks)
    jobs = [["8b-ntp"], *[["8b-ntp", "train.precision=fp8"]] * (torch.cuda.get_device_capability() >= (8, 9))]
    jobs += [["8b-nextlat-fsp_revlm", *["parallel.zero=3"] * (ranks < 128)]] * (ranks >= 8)
    with as_one_rank_of(ranks, 0, "cuda") if arguments.as_one_of else nullcontext():
        for words in [] if arguments.torchtitan else jobs:
            sizes = [f"parallel.dp={ranks}", f"train.global_batch={ROWS * ranks}", f"model.layers={layers}"]
            ours([*words, *sizes], device, arguments)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        if arguments.torchtitan:
            torchtitan(layers, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
