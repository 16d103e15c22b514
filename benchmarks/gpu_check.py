"""Checks every CUDA path against fp64, then times them, on all the GPUs that it finds.

    python benchmarks/gpu_check.py [kernels attention stage apex job speed]

`speed` writes this machine's table of constants for `foresight plan --gpu` and `foresight rehearse --gpu`. With --cpu
the checks run on the CPU's own paths, which tests this script.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_ext.config.layout import PipelineLayout
from megatron_ext.config.model import LlamaConfig, PerformanceConfig
from megatron_ext.engine.backends import attention_backends, resolve_backends
from megatron_ext.eval.generation.cache import Cache, Window
from megatron_ext.kernels.vocabulary import VocabularyPass
from megatron_ext.model.batch import NO_LABEL, Batch, ahead
from megatron_ext.model.documents import documents_in
from megatron_ext.objectives.accumulator import LossAccumulator
from megatron_ext.objectives.registry import Registry
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.planning.bench.table import choose
from megatron_ext.planning.bench.workloads import Workload, alone

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-4}  # of a tensor's norm
SMALL = LlamaConfig(dim=256, layers=2, heads=4, kv_heads=2, vocab_size=5003)
POSITIONS = torch.cat([torch.arange(length) for length in (1, 2, 3, 7, 243, 130, 1, 1, 124)]).view(2, 256)
TABLE = "runs/gpu.yaml"
SCRIPTS = Path(__file__).parent


def error_of(ours, exact):
    return float((ours.cpu().double() - exact.cpu()).norm() / exact.norm())


def compare(what, ours, exact, dtype, tolerance=None):
    errors = [error_of(a, b) for a, b in zip(ours, exact, strict=True)]
    print(f"  {what}, {str(dtype).removeprefix('torch.')}: off by {max(errors):.1e}", flush=True)
    assert all(error < (tolerance or TOLERANCE[dtype]) for error in errors)
    assert statistics.median(errors) < TOLERANCE[dtype] / 2


def kernels(device):
    """The three vocabulary losses and their gradients, against autograd."""
    count, vocab = 1100, 50_257 if device.type == "cuda" else 503
    with device:
        given = [
            each.bfloat16()
            for each in (0.3 * torch.randn(vocab, 64), *torch.randn(3, count, 64), torch.randn(vocab) - 8)
        ]
        labels, windows, sizes = (
            torch.randint(vocab, [count]),
            torch.randint(vocab, [count, 9]),
            torch.randint(10, [count]),
        )
        scale, weights = torch.rand(count), torch.rand(vocab)
        members = (torch.arange(9) < sizes[:, None]).double()
        bags = torch.zeros(count, vocab, dtype=torch.double).scatter_add_(1, windows, members).clamp(max=1)
    weight, h, g, a, bias = inputs = [each.double().requires_grad_() for each in given]
    targets = (h @ weight.T).detach().log_softmax(-1)
    exact = [
        F.cross_entropy(h @ weight.T, labels, reduction="none"),
        F.kl_div((g @ weight.detach().T).log_softmax(-1), targets, log_target=True, reduction="none").sum(-1),
        F.binary_cross_entropy_with_logits(a @ weight.T + bias, bags, weights.double(), reduction="none").sum(-1),
    ]
    exact = [*(each.detach() for each in exact), *torch.autograd.grad(sum(exact) @ scale.double(), inputs)]
    for dtype in TOLERANCE:
        for triton in (False, True) if device.type == "cuda" else (False,):
            head = Embedding(vocab, 64, TensorGroup())
            head.weight = torch.nn.Parameter(given[0].to(dtype))
            h, g, a, bias = inputs = [each.to(dtype, copy=True).requires_grad_() for each in given[1:]]
            chunked = VocabularyPass(head, triton=triton)
            entropies, own = chunked.cross_entropy(h, labels, scale)
            losses = (
                entropies,
                chunked.divergence(g, own, scale)[0],
                chunked.bag_of_words(a, bias, weights, windows, sizes, scale),
            )
            gradients = torch.autograd.grad(chunked.total(), [head.weight, *inputs])
            compare("triton" if triton else "torch", [*losses, *gradients], exact, dtype)


def attention(device):
    """Each back end against a mask, that one document cannot move the next, and decoding from a cache."""
    batch = packed_batch(torch.zeros_like(POSITIONS))
    columns, counted = torch.arange(512), ~batch.padding().flatten()
    mask = ((columns - POSITIONS.flatten())[:, None] <= columns) & (columns <= columns[:, None])
    for size in (64, 128):
        *given, upstream = (torch.randn(512, heads, size).bfloat16() for heads in (4, 2, 2, 4))
        inputs, upstream = [each.double().requires_grad_() for each in given], upstream[counted]
        exact = F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in inputs), mask, enable_gqa=True)
        exact = exact.transpose(0, 1)[counted]
        exact = [exact.detach(), *torch.autograd.grad(exact, inputs, upstream.double())]
        backends = attention_backends(device, torch.bfloat16, [SMALL])
        for backend, dtype in [("sdpa", torch.float32), *((name, torch.bfloat16) for name in backends)]:
            mix = documents_in(batch, backend, device)
            inputs = [each.to(device, dtype, copy=True).requires_grad_() for each in given]
            ours = mix(*inputs, None)[counted]
            gradients = torch.autograd.grad(ours, inputs, upstream.to(ours))
            compare(f"{backend}, heads of {size}", [ours.detach(), *gradients], exact, dtype)
            edited = [each.detach().index_fill(0, torch.arange(6, 13, device=device), 1) for each in inputs]
            assert mix(*edited, None)[13:].equal(mix(*(each.detach() for each in inputs), None)[13:])
    windows = [([0, 0], 9), ([9, 9], 1), ([10, 4], 3), ([-1, 5], 4), ([13, 7], 1)]
    given = [[torch.randn(2 * width, heads, 64).bfloat16() for heads in (4, 2, 2)] for _, width in windows]
    for each in given[3]:
        each[0] = each[1]  # a position before 0 stands for 0

    def decode(like, backend):
        cache = Cache(SMALL, 2, 20, like, backend)
        for (starts, width), inputs in zip(windows, given, strict=True):
            attend = cache.attention_context(Window(starts, width, like.device)).attention_fn
            yield attend(*(each.to(like) for each in inputs), None).flatten()

    exact = list(decode(torch.zeros(0).double(), "sdpa"))
    for backend in backends:
        like = torch.zeros(0, device=device).bfloat16()
        compare(f"decoding by {backend}", list(decode(like, backend)), exact, torch.bfloat16)


def packed_batch(tokens):
    return Batch(tokens, POSITIONS, torch.where(ahead(POSITIONS, 1) > 0, ahead(tokens, 1), NO_LABEL))


def stage(device):
    """Every gradient of every objective together, against the CPU's path in fp64, and with no wait for the device."""
    chosen, tokens = choose("+".join(Registry().names), 2), torch.randint(SMALL.vocab_size, POSITIONS.shape)
    # In its warm-up, too little of an objective's gradient would reach the backbone for an error in it to show.
    chosen = {name: (kind, config.model_copy(update={"backbone_warmup": 0})) for name, (kind, config) in chosen.items()}
    rows, weights = packed_batch(tokens).pack(), None
    reference = Workload(SMALL, chosen, 2, 256, torch.device("cpu"), "fp32", PerformanceConfig(attention="sdpa"))

    def gradients(workload, passes, dtype=None):
        nonlocal weights
        built = workload.build(PipelineLayout(), workload.cost.split(PipelineLayout()))
        both = torch.nn.ModuleList([built, *built.encoders.values()]).to(dtype)
        weights = weights or {name: value.bfloat16() for name, value in both.state_dict().items()}
        both.load_state_dict(weights)
        micro_batch = (rows.to(workload.device),)
        for number in range(passes):  # the first may compile
            both.zero_grad()
            built.begin_step([micro_batch], 1, LossAccumulator())
            if strict := number and workload.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                built(micro_batch).backward()
            finally:
                if strict:
                    torch.cuda.set_sync_debug_mode("default")
        return [parameter.grad for parameter in both.parameters() if parameter.requires_grad and parameter.numel() > 1]

    exact = gradients(reference, 1, torch.float64)
    compiled = {"recompute": "selective", "compile": device.type == "cuda"}
    cases = [("fp32", {}), ("bf16", {}), ("bf16", {"recompute": "layer"}), ("bf16", compiled)]
    for precision, options in cases:
        workload = replace(reference, device=device, precision=precision)
        speed = resolve_backends(PerformanceConfig(**options), device, workload.dtype, [SMALL])
        # JTP's slots start nearly equal, so its attention's gradients are small differences.
        what, tolerance = f"{speed.attention}, {speed.losses} {options}", 2 * TOLERANCE[workload.dtype]
        compare(what, gradients(replace(workload, speed=speed), 2), exact, workload.dtype, tolerance)
    if device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9):
        emulated = gradients(replace(reference, precision="fp8"), 1)
        ours = gradients(replace(reference, device=device, precision="fp8", speed=speed), 2)
        errors = [[error_of(a, b) for a, b in zip(each, exact, strict=True)] for each in (ours, emulated)]
        print(f"  fp8: off by {statistics.median(errors[0]):.1e}, and in emulation {statistics.median(errors[1]):.1e}")
        assert all(ours < 1.5 * emulated + 2**-6 for ours, emulated in zip(*errors, strict=True))


def apex(device):
    """Three steps of its optimizer against PyTorch's, through the engine."""
    if not find_spec("amp_C"):
        print("  skipped: apex is not installed")
        return
    states = []
    with alone(device):
        for name in ("apex", "torch"):
            torch.manual_seed(0)
            workload = Workload(SMALL, {}, 2, 256, device, "fp32", PerformanceConfig(attention="sdpa", optimizer=name))
            engine, batches = workload.engine(), [(workload.batch().pack(),)]
            for limit in (float("inf"), 0, float("inf")):  # the second is skipped
                engine.train(batches, 1, LossAccumulator(), 1e-5, limit)
            assert engine.optimizer.updates == 2
            states.append([shard.values.double() for shard in engine.optimizer.shards(copies=False)])
    compare("apex", *states, torch.float32)


def job(device):
    """The two-phase job over NCCL, at each ZeRO level and layout that the GPUs allow, against one CPU process."""
    on_all(device, "gpu_job.py", device.type)


def speed(device):
    """The constants, then whole steps of the 8B model's layers beside the estimate and torchtitan."""
    on_all(device, "gpu_constants.py", TABLE)
    on_all(device, "gpu_speed.py", "--table", TABLE)
    if find_spec("torchtitan"):
        on_all(device, "gpu_speed.py", "--torchtitan")
    if torch.cuda.device_count() == 1:
        on_all(device, "gpu_speed.py", "--table", TABLE, "--as-one-of", 256)
    print(f"  For this machine's own estimates: foresight rehearse RECIPE --gpus N --gpu {TABLE}")


def on_all(device, script, *arguments):
    """Each has its processes, and so the GPUs' memory, to itself."""
    ranks = torch.cuda.device_count() if device.type == "cuda" else 2
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, f"--nproc-per-node={ranks}", SCRIPTS / script, *map(str, arguments)], check=True)


def main():
    checks = {check.__name__: check for check in (kernels, attention, stage, apex, job, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks), help="default: all")
    parser.add_argument("--minutes", type=int, default=30, help="stop after this long; default: 30")
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(checks):
        parser.error(f"there is no check named {min(unknown)}")
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit("error: no GPU is visible")
    failed = []
    signal.signal(
        signal.SIGALRM, lambda *_: sys.exit(f"Stopped after {arguments.minutes} minutes; failed so far: {failed}")
    )
    signal.alarm(60 * arguments.minutes)
    for name in [name for name in arguments.checks if not (arguments.cpu and name == "speed")]:
        print(f"{name}: {checks[name].__doc__}", flush=True)
        began = time.monotonic()
        torch.manual_seed(0)
        try:
            checks[name](torch.device("cpu") if arguments.cpu else torch.device("cuda", 0))
        except Exception:  # time on a GPU is short, so the other checks still run
            traceback.print_exc()
            failed.append(name)
        torch.cuda.empty_cache()
        print(f"  {time.monotonic() - began:.0f} s")
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
