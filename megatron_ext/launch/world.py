"""Decides how many ranks a job has and on what device, and joins them into a process group."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError

from ..config.checks import check_recipe
from ..config.recipe import Recipe
from ..monitoring.noise import quiet_libraries
from .doctor import check_gpu
from .watchdog import Watchdog

# The others wait while rank 0 checks data or exports. In training, the watchdog is quicker.
TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    local_rank: int
    size: int
    rendezvous: str = "env://"
    per_node: int | None = None  # ranks, if the launcher says


def given_rank(environment: Mapping[str, str]) -> RankInfo | None:
    """Return this process's rank, if torchrun or srun started it as one rank of a job."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        keys = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        rank, local_rank, size, per_node = (int(environment.get(key, 0)) for key in keys)
        return RankInfo(rank, local_rank, size, per_node=per_node or None)
    # One task, or a batch script without srun, is no group of ranks: we then start our own.
    if (size := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return None
    hosts = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
    host = environment.get("MASTER_ADDR") or subprocess.check_output(hosts, text=True).split()[0]
    if not (port := environment.get("MASTER_PORT")):
        port = str(20_000 + (16 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])) % 10_000)
    rank, local_rank = int(environment["SLURM_PROCID"]), int(environment["SLURM_LOCALID"])
    per_node = size // int(environment.get("SLURM_STEP_NUM_NODES", 1))
    return RankInfo(rank, local_rank, size, f"tcp://{host}:{port}", per_node)


def fit_to_world(recipe: Recipe, given_ranks: int | None, gpus: int) -> Recipe:
    """Settle `parallel.device` and `parallel.dp`. By default, data parallelism takes up all the ranks or GPUs."""
    layout = recipe.parallel
    device = layout.device if layout.device != "auto" else "cuda" if gpus else "cpu"
    available = given_ranks or (gpus if device == "cuda" else 0)
    dp = layout.dp or max(1, available // (layout.tp * layout.pp))
    layout = layout.model_copy(update={"dp": dp, "device": device})
    shape = f"parallel: dp {dp} x tp {layout.tp} x pp {layout.pp} needs {layout.ranks}"
    if given_ranks and layout.ranks != given_ranks:
        raise InputError(f"{shape} ranks, but {given_ranks} were started; change the layout or the launch")
    if device == "cuda" and (not gpus or layout.ranks > available):
        raise InputError(f"{shape} GPUs, but {gpus} are visible; use a smaller layout, or parallel.device=cpu")
    recipe = recipe.model_copy(update={"parallel": layout})
    check_recipe(recipe)
    return recipe


def join(place: RankInfo, device_type: str, hang_minutes: float | None = None) -> torch.device:
    """Join the job's process group, and return this rank's device."""
    device = torch.device("cpu")
    local_rank = place.local_rank
    if device_type == "cuda":
        local_rank %= torch.cuda.device_count()  # a scheduler may show each task only its own GPU
        device = torch.device("cuda", local_rank)
        with Watchdog(hang_minutes, place.rank):
            check_gpu(device)
        torch.cuda.set_device(device)
    os.environ.update(
        DS_ACCELERATOR=device_type, RANK=str(place.rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(place.size)
    )
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder, which the watchdog dumps
    quiet_libraries()
    backend = "nccl" if device_type == "cuda" else "gloo"
    # Smaller groups, DeepSpeed's too, would not inherit it, and NCCL's own 10 minutes would cut in before the watchdog.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    with Watchdog(hang_minutes, place.rank):
        dist.init_process_group(backend, place.rendezvous, TIMEOUT, place.size, place.rank)
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects only now
    return device
