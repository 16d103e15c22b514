"""One rank of gpu_check.py's `job`: real runs at each layout that the ranks allow, against one CPU process in fp32.

torchrun --nproc-per-node N benchmarks/gpu_job.py cuda
"""

import contextlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.jobs.job import plan_job
from megatron_ext.jobs.phases import run_phases
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.launch.stopping import StopRequest
from megatron_ext.launch.world import fit_to_world, given_rank, join
from megatron_ext.parallel.mesh import on_rank_zero

JOB = (
    "objectives.nextlat=on objectives.fsp_revlm=on teacher.train.steps=4 optimizer.schedule=constant "
    "optimizer.eps=1e-4 model.dim=256 train.steps=6 train.z_loss=1e-3 objectives.nextlat.backbone_warmup=2 "
    "objectives.fsp_revlm.backbone_warmup=0 optimizer.name=muon"
)


def layouts(ranks):
    found = [f"parallel.zero={level}" for level in ((1, 2, 3) if ranks > 1 else (1,))]
    if ranks % 2 == 0:
        found += ["parallel.tp=2", "parallel.tp=2 parallel.sequence=true parallel.zero=3", "parallel.pp=2"]
        found += ["parallel.pp=2 parallel.schedule=dualpipev"]
    return found + ["parallel.tp=2 parallel.pp=2 parallel.sequence=true"] * (ranks % 4 == 0)


def figures(run):
    """Every step's loss and gradient norm, and the optimizers' first moments, which are a mean of all the gradients."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = Checkpoint.latest(run).tensors()
    moments = [
        files.read(name).flatten() for name in sorted(files.tensors) if name.startswith(("exp_avg/", "momentum/"))
    ]
    return [*(torch.tensor([line[key] for line in lines]) for key in ("loss", "grad_norm")), torch.cat(moments)]


def main(device_type):
    place = given_rank(os.environ)
    device = join(place, device_type)
    folder = Path(on_rank_zero(tempfile.mkdtemp))
    job = [*JOB.split(), f"train.global_batch={4 * place.size}"]

    def on_the_cpu():
        alone = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
        command = [sys.executable, "-m", "megatron_ext", "train", "tiny", *job, f"run_dir={folder}/cpu"]
        command += [f"data.prepare.sources=[{inspect.__file__}]", "data.prepare.val_fraction=0"]
        subprocess.run([*command, "parallel.device=cpu"], env=alone, check=True, capture_output=True)

    def check(name, tolerance, *stretches):
        for settings in stretches:
            keys = [f"run_dir={folder / name}", f"data.path={folder}/cpu/data/rows", f"parallel.device={device_type}"]
            recipe = fit_to_world(load_recipe("tiny", [*job, *keys, *settings.split()]), place.size, place.size)
            with contextlib.redirect_stdout(io.StringIO()):
                run_phases(on_rank_zero(lambda recipe=recipe: plan_job(recipe)), [], device, StopRequest())
        pairs = zip(figures(folder / name), figures(folder / "cpu"), strict=True)
        error = max(float((ours - exact).norm() / exact.norm()) for ours, exact in pairs)
        if place.rank == 0:
            print(f"  {place.size} ranks, {', then '.join(stretches)}: off by {error:.1e}", flush=True)
        assert error < tolerance

    on_rank_zero(on_the_cpu)
    for number, layout in enumerate(layouts(place.size)):
        check(f"fp32-{number}", 1e-4, layout)
    compiled = f"train.precision=bf16 speed.compile={device_type == 'cuda'} speed.recompute=selective"
    last = f"{compiled} {layouts(place.size)[-1]}"
    check("resumed", 0.1, "train.precision=bf16 train.steps=3", f"{compiled} parallel.zero=3 train.steps=5", last)
    check("stored", 0.1, "train.precision=bf16 teacher.states=stored")
    on_rank_zero(lambda: shutil.rmtree(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
