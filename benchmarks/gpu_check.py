"""Checks every CUDA path of one GPU against fp64, then prints the benchmark table.

    python benchmarks/gpu_check.py [kernels attention stage apex job table]

Only `job`, and the whole steps in `table`, need DeepSpeed. With --cpu the same checks run on the CPU's own paths, which
tests this script.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F

from megatron_ext.bench.table import choose
from megatron_ext.bench.workloads import Workload, alone
from megatron_ext.kernels.vocabulary import VocabularyPass
from megatron_ext.model.batch import NO_LABEL, Batch, ahead
from megatron_ext.model.config import LlamaConfig, Speed
from megatron_ext.model.documents import documents_in
from megatron_ext.objectives.registry import Registry
from megatron_ext.objectives.tally import Tally
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.stages import Route
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.training.backends import settled

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-4}  # of a tensor's norm
SMALL = LlamaConfig(dim=256, layers=2, heads=4, kv_heads=2, vocab_size=5003)
POSITIONS = torch.cat([torch.arange(length) for length in (1, 2, 3, 7, 243, 130, 1, 1, 124)]).view(2, 256)
FORESIGHT = [sys.executable, "-m", "megatron_ext"]


def compare(what, ours, exact, dtype, tolerance=None):
    errors = [float((a.cpu().double() - b.cpu()).norm() / b.norm()) for a, b in zip(ours, exact, strict=True)]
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
    """Each back end against a mask, and that one document cannot move the next."""
    *given, upstream = (torch.randn(512, heads, 64).bfloat16() for heads in (4, 2, 2, 4))
    columns, inputs = torch.arange(512), [each.double().requires_grad_() for each in given]
    mask = ((columns - POSITIONS.flatten())[:, None] <= columns) & (columns <= columns[:, None])
    exact = F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in inputs), mask, enable_gqa=True).transpose(
        0, 1
    )
    exact = [exact.detach(), *torch.autograd.grad(exact, inputs, upstream.double())]
    fused = ["varlen", *["flash"] * bool(find_spec("flash_attn"))] if device.type == "cuda" else []
    for backend, dtype in [("sdpa", torch.float32), *((name, torch.bfloat16) for name in ("sdpa", *fused))]:
        mix = documents_in(POSITIONS, backend, device)
        inputs = [each.to(device, dtype, copy=True).requires_grad_() for each in given]
        ours = mix(*inputs, None)
        compare(backend, [ours.detach(), *torch.autograd.grad(ours, inputs, upstream.to(ours))], exact, dtype)
        edited = [each.detach().index_fill(0, torch.arange(6, 13, device=device), 1) for each in inputs]
        assert mix(*edited, None)[13:].equal(mix(*(each.detach() for each in inputs), None)[13:])


def stage(device):
    """Every gradient of every objective together, against the CPU's path in fp64, and with no wait for the device."""
    chosen, tokens = choose("+".join(Registry().names), 2), torch.randint(SMALL.vocab_size, POSITIONS.shape)
    rows = Batch(tokens, POSITIONS, torch.where(ahead(POSITIONS, 1) > 0, ahead(tokens, 1), NO_LABEL)).pack()
    reference = Workload(SMALL, chosen, 2, 256, torch.device("cpu"), torch.float64, Speed(attention="sdpa"))
    weights = None

    def gradients(workload, passes):
        nonlocal weights
        built = workload.build(Route(), workload.cost.split(Route()))
        both = torch.nn.ModuleList([built, built.teacher.model])
        weights = weights or {name: value.bfloat16() for name, value in both.state_dict().items()}
        both.load_state_dict(weights)
        micro_batch = (rows.to(workload.device),)
        for number in range(passes):  # the first may compile
            built.zero_grad()
            built.begin_round([micro_batch], 1, Tally())
            built.expect([micro_batch])
            if strict := number and workload.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            try:
                built(micro_batch).backward()
            finally:
                if strict:
                    torch.cuda.set_sync_debug_mode("default")
        return [parameter.grad for parameter in built.parameters() if parameter.numel() > 1]

    exact = gradients(reference, 1)
    cases = [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"recompute": "layer"})]
    for dtype, options in [*cases, (torch.bfloat16, {"recompute": "selective", "compile": True})]:
        speed = settled(Speed(**options), device, dtype, [SMALL])
        compare(
            f"{speed.attention}, {speed.losses} {options}",
            gradients(replace(reference, device=device, dtype=dtype, speed=speed), 2),
            exact,
            dtype,
            2 * TOLERANCE[dtype],  # JTP's slots start nearly equal, so its attention's gradients are small differences
        )


def apex(device):
    """Three steps of its optimizer against PyTorch's, through the engine."""
    if not find_spec("amp_C"):
        print("  skipped: apex is not installed")
        return
    from megatron_ext.config.recipe import Optimizer, Train
    from megatron_ext.parallel.mesh import Mesh
    from megatron_ext.training.engine import Engine

    states = []
    with alone(device):
        for name in ("apex", "torch"):
            torch.manual_seed(0)
            workload = Workload(SMALL, {}, 2, 256, device, torch.float32, Speed(attention="sdpa", optimizer=name))
            built, batches = workload.build(Route(), workload.cost.split(Route())), [(workload.batch().pack(),)]
            train = Train(global_batch=2, micro_batch=2, precision="fp32")
            engine = Engine(built, Mesh.create(1, 1, 1, device), train, Optimizer(eps=1e-4))
            for limit in (float("inf"), 0, float("inf")):  # the second is skipped
                engine.train(batches, 1e-3, limit)
            assert engine.updates == 2
            states.append([piece.values.double() for piece in engine.pieces(copies=False)])
    compare("apex", *states, torch.float32)


def job(device):
    """The two-stage job in bf16, stopped and resumed with compiled layers, against the same job on the CPU in fp32."""
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        common = [
            "objectives.nextlat=on",
            "objectives.fsp_revlm=on",
            "teacher.train.steps=10",
            "optimizer.schedule=constant",
        ]
        ours = [f"run_dir={folder}/ours", f"parallel.device={device.type}", "train.precision=bf16", "parallel.dp=1"]
        plain = [f"run_dir={folder}/plain", "parallel.device=cpu", f"data.path={folder}/ours/data/rows"]
        for settings in (
            [*ours, "train.steps=5"],
            [*ours, "train.steps=10", f"speed.compile={device.type == 'cuda'}"],
            [*plain, "train.steps=10"],
        ):
            subprocess.run([*FORESIGHT, "train", "tiny", *common, *settings], check=True, stdout=subprocess.DEVNULL)
        for run in ("ours", "plain"):
            lines = Path(folder, run, "metrics.jsonl").read_text().splitlines()
            losses.append(
                [torch.tensor([json.loads(line)[key] for line in lines]).double() for key in ("loss", "grad_norm")]
            )
    compare("ten losses and norms", *losses, torch.bfloat16, 0.02)


def table(device):
    """The 8B model's head, then the 1.3B model. Each has a process, and so the GPU's memory, to itself."""
    scripts = Path(__file__).parent
    commands = [
        [sys.executable, scripts / "loss_pass.py", "--tokens=8192", "--dim=4096", "--vocab=128256"],
        [*FORESIGHT, "bench", "loss", "stage", "--size=1.3b", "--rows=8", "--compile"],
    ]
    if find_spec("deepspeed"):
        commands.append(
            [sys.executable, scripts / "peers.py", "--size=1.3b", "--rows=4", "--micro-batches=8", "--compile"]
        )
    for command in commands if device.type == "cuda" else [[*FORESIGHT, "bench", "loss", "--objectives=ntp"]]:
        subprocess.run(command, check=True)


def main():
    checks = {check.__name__: check for check in (kernels, attention, stage, apex, job, table)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks), help="default: all")
    parser.add_argument("--minutes", type=int, default=8, help="stop after this long; default: 8")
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
    for name in arguments.checks:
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
