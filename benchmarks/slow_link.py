"""Data parallelism on a slow link: this checkout against an earlier commit, and both against the cost model.

python benchmarks/slow_link.py [--against 1a7b6a9] [--megabits 800]

Two real CPU ranks train in a network namespace of their own, whose loopback `tc tbf` slows. The default commit reduces
with DeepSpeed's own ZeRO-1. It needs `unshare`, `ip` and `tc`, and user namespaces or root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.planning.bench.measure import best_seconds
from megatron_ext.planning.hardware import load_hardware
from megatron_ext.planning.job_spec import JobSpec
from megatron_ext.planning.rehearsal import Rehearsal

ROOT, CPU = Path(__file__).parent.parent, torch.device("cpu")
JOB = [
    "model.dim=512",
    "model.layers=6",
    "model.heads=8",
    "model.kv_heads=8",
    "data.prepare.seq_len=256",
    "train.global_batch=8",
    "train.micro_batch=2",
    "train.steps=8",
    "validation.rows=0",
    "parallel.dp=2",
    "parallel.device=cpu",
]


def measure_rank(rank, folder):
    """Time a matmul, a pass over memory and an all-gather, on both ranks at once as in training."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    left, right, values = torch.randn(512, 512), torch.randn(512, 1408), torch.randn(2, 1 << 22)
    works = {
        "matmul": lambda: [left @ right for _ in range(20)],
        "memory": lambda: values[0] + values[1],
        "link": lambda: dist.all_gather(list(values), values[rank].clone()),
    }
    seconds = best_seconds(works, CPU, 3)
    rates = 40 * 512 * 512 * 1408 / seconds["matmul"] / 1e12, 1.5 * values.nbytes / seconds["memory"] / 1e9
    if rank == 0:
        Path(folder, "rates").write_text(json.dumps([*rates, values[0].nbytes / seconds["link"] / 1e9]))


def step_seconds(source, run, *settings):
    command = [sys.executable, "-P", "-m", "megatron_ext", "train", "tiny", *JOB, f"run_dir={run}", *settings]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONPATH": str(source)})
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(lines[0]["tokens"] / line["tokens_per_second"] for line in lines[2:])


def compare(commit, folder):
    (earlier := folder / "earlier").mkdir()
    subprocess.run(["tar", "x", "-C", earlier], input=subprocess.check_output(["git", "-C", ROOT, "archive", commit]))
    for name in ("eval", "recipes", "slurm"):
        (earlier / "megatron_ext" / name).symlink_to(earlier / name)
    torch.multiprocessing.spawn(measure_rank, (folder,), 2)
    tflops, memory, link = json.loads((folder / "rates").read_text())
    print(f"Each rank has {1e3 * tflops:.0f} GFLOP/s, {memory:.1f} GB/s of memory, {1e3 * link:.0f} MB/s of link")
    constants = {"matmul_tflops": {"fp32": tflops}, "attention_tflops": {"flash2": tflops}, "pair_gb_per_second": link}
    hardware = load_hardware("h100").model_copy(update=constants | {"memory_gb_per_second": memory})

    job = JobSpec.of(load_recipe("tiny", JOB))
    parts = Rehearsal.of(job, hardware).seconds()
    # The earlier path all-reduces all the gradients and then gathers all the weights, with nothing beside either.
    size = 4 * job.parameters["total"]
    exposed = sum(hardware.collective_seconds(kind, size, [0, 1]) for kind in ("all_reduce", "all_gather"))
    estimates = sum(parts.values()) - parts["data_parallel_traffic"] + exposed, sum(parts.values())
    measured = step_seconds(earlier, folder / "earlier-run"), step_seconds(ROOT, folder / "run")
    for name, seconds, estimate in zip((commit, "this checkout"), measured, estimates, strict=True):
        print(f"{name}: {seconds:.2f} s a step, estimated {estimate:.2f} s ({estimate / seconds - 1:+.0%})")
    print(f"{measured[0] / measured[1]:.2f}x as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="1a7b6a9", metavar="COMMIT")
    parser.add_argument("--megabits", type=int, default=800, help="a second, for both directions together")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        sys.exit(subprocess.call(["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"]))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit = f"tbf rate {arguments.megabits}mbit burst 512kb latency 1s"
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit.split()], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.against, Path(folder))


if __name__ == "__main__":
    main()
