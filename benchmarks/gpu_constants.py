"""Measures the cost model's constants on real layers of Llama 3 8B, and writes them as a table.

torchrun --nproc-per-node N benchmarks/gpu_constants.py FILE
"""

import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from megatron_ext.config.layout import PipelineLayout
from megatron_ext.config.model import PerformanceConfig
from megatron_ext.engine.backends import attention_backends, resolve_backends
from megatron_ext.launch.world import given_rank, join
from megatron_ext.parallel.stages import LayerSplit
from megatron_ext.planning.bench.measure import best_seconds
from megatron_ext.planning.bench.table import SIZES
from megatron_ext.planning.bench.workloads import Workload
from megatron_ext.planning.hardware import local_hardware, wire_bytes

LAYERS, REPEATS = 4, 10
MODEL, _, SEQ_LEN = SIZES["8b"]


def kernel_seconds(work, passes):
    """Return a pass's seconds by kind of kernel, once the GPU is as hot as it is in training."""
    for _ in range(REPEATS):
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            work()
        torch.cuda.synchronize()
    seconds = Counter()
    for event in profile.key_averages():
        name = event.key.lower()
        is_matmul = any(word in name for word in ("nvjet", "gemm", "cutlass")) and "triton" not in name
        kind = "attention" if "flash" in name else "matmuls" if is_matmul else "elementwise"
        seconds[kind] += event.self_device_time_total / 1e6 / REPEATS / passes
    return seconds


def layer_seconds(device, precision, attention):
    speed = resolve_backends(PerformanceConfig(attention=attention, compile=True), device, torch.bfloat16, [MODEL])
    workload = Workload(MODEL, {}, 1, SEQ_LEN, device, precision, speed)
    work = workload.stage(PipelineLayout(1, 3), LayerSplit([range(LAYERS)] * 3))
    seconds = kernel_seconds(work, LAYERS)
    parts = ", ".join(f"{kind} {1e3 * time:.2f} ms" for kind, time in sorted(seconds.items()))
    say(f"  a layer in {precision}, by {speed.attention}: {parts}")
    return seconds


def link_rate(device, group):
    whole = torch.randn(dist.get_world_size(group), 1 << 26, device=device)
    gather = {"": lambda: dist.all_gather(list(whole), whole[0].clone(), group)}
    return round(wire_bytes("all_gather", whole.nbytes, len(whole)) / best_seconds(gather, device, 5)[""] / 1e9)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(file):
    device = join(given_rank(os.environ), "cuda")
    table, flops = local_hardware().model_dump(), 6 * MODEL.layer_products * SEQ_LEN / 1e12
    backends = [name for name in attention_backends(device, torch.bfloat16, [MODEL]) if name not in ("sdpa", "flash2")]
    table["name"], table["attention_tflops"] = f"measured {torch.cuda.get_device_name(device)}", {}
    for backend in reversed(backends):
        seconds = layer_seconds(device, "bf16", backend)
        rate = 6 * MODEL.dim * SEQ_LEN * (SEQ_LEN + 256) / seconds["attention"] / 1e12
        table["attention_tflops"][backend.replace("varlen", "flash2")] = round(rate)
    table["matmul_tflops"] = {"bf16": round(flops / seconds["matmuls"]), "fp32": table["matmul_tflops"]["fp32"]}
    table["layer_elementwise_ms"] = round(1e3 * seconds["elementwise"], 2)
    if torch.cuda.get_device_capability(device) >= (8, 9):
        fp8 = layer_seconds(device, "fp8", backends[0])
        with_casts = fp8["matmuls"] + fp8["elementwise"] - seconds["elementwise"]
        table["matmul_tflops"]["fp8"] = round(flops / with_casts)

    losses = Workload(
        MODEL, {}, 1, SEQ_LEN, device, "bf16", resolve_backends(PerformanceConfig(), device, torch.bfloat16, [MODEL])
    )
    for chunk in (1024, 2048, 4096):
        work = replace(losses, speed=losses.speed.model_copy(update={"chunk_tokens": chunk})).loss_pass()
        seconds = kernel_seconds(work, 1)
        total, matmuls = 1e3 * seconds.total(), 1e3 * seconds["matmuls"]
        say(f"  the loss pass, {chunk} tokens at a time: {total:.1f} ms, of which {matmuls:.1f} in matmuls")
    total, gradient = torch.randn(1 << 28, device=device), torch.randn(1 << 28, device=device).bfloat16()
    adam = torch.optim.AdamW([total], fused=True)
    total.grad = gradient.float()
    seconds = best_seconds({"add": lambda: total.add_(gradient), "adam": adam.step}, device, 5)
    table["memory_gb_per_second"] = round(10 * len(total) / seconds["add"] / 1e9)
    say(f"  AdamW: {1e12 * seconds['adam'] / len(total):.1f} ms for a billion parameters")

    unmeasured = ["fp32", "kernel_microseconds", "network_gb_per_second", "latency_microseconds"]
    if (ranks := dist.get_world_size()) > 1:
        table["gpus_per_node"], table["node_gb_per_second"] = ranks, link_rate(device, None)
        pairs = [list(range(start, min(start + 2, ranks))) for start in range(0, ranks, 2)]
        table["pair_gb_per_second"] = link_rate(device, dist.new_subgroups_by_enumeration(pairs)[0])
    else:
        unmeasured += ["gpus_per_node", "pair_gb_per_second", "node_gb_per_second"]
    heading = f"# Measured with torch {torch.__version__}. These are the shipped table's: {', '.join(unmeasured)}.\n"
    text = heading + yaml.safe_dump(table, sort_keys=False, default_flow_style=None)
    if dist.get_rank() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        print(f"  Wrote {file}:\n{text}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
