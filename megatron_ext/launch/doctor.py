"""Checks that this machine can train. Each check returns what it found, or raises an error with the remedy."""

import ctypes
import os
import shutil
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError
from data_pipeline.locks import locked

from ..monitoring.progress import in_bytes
from ..runs.events import this_node

DRIVERS = {12: 525, 13: 580}  # the least that each major release of CUDA needs
REDUCED_BYTES = {"cuda": 1 << 28, "cpu": 1 << 24}


class NodeError(InputError):
    """This node is at fault, and another may not be."""


def check_gpu(device: torch.device) -> None:
    """Run the quick checks, with which each rank of a GPU job begins."""
    try:
        check_driver(driver_cuda(), torch.version.cuda)
        check_kernel(device)
    except InputError as error:
        raise NodeError(f"{this_node()}: {error}") from None


def driver_cuda() -> int | None:
    """Return the newest CUDA that the driver runs, as 12040 for 12.4, or None without a driver."""
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return None
    return None if failed else version.value


def check_driver(driver: int | None, built_for: str | None) -> str:
    """Compare the driver with torch's build. Counting the GPUs would not: it works with any driver."""
    if driver is None:
        raise InputError("there is no NVIDIA driver here")
    runs, needed = f"CUDA {driver // 1000}.{driver % 1000 // 10}", int((built_for or "0").split(".")[0])
    if not 0 < needed <= driver // 1000:
        raise InputError(
            f"the driver runs up to {runs}, and torch is built for {f'CUDA {built_for}' if needed else 'the CPU'}; "
            + f"update the driver to {DRIVERS.get(needed, 'a later one')}, or " * bool(needed)
            + f"run `pip install --force-reinstall torch=={torch.__version__.split('+')[0]} torchvision "
            "--index-url URL`, with the URL that pytorch.org/get-started gives for CUDA 12"
        )
    return f"it runs up to {runs}, and torch is built for {built_for}"


def check_kernel(device: torch.device) -> str:
    try:
        ones = torch.ones(256, 256, device=device)
        right = bool((ones @ ones == 256).all())
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"no kernel runs on {device} ({cause}); see `nvidia-smi`, and have the node looked at"
        ) from None
    if not right:
        raise InputError(f"{device} multiplies wrongly; have the node looked at")
    return f"a matmul on {device} is right"


def check_compiler() -> str:
    """Check what Triton needs to build its launchers."""
    if not (compiler := shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")):
        raise InputError("Triton needs a C compiler; install gcc, load its module in the site's `setup`, or set CC")
    if not Path(include := sysconfig.get_path("include"), "Python.h").exists():
        raise InputError(f"Triton needs Python.h, and {include} lacks it; install python3-dev, or use conda's Python")
    return f"{compiler}, and Python.h"


def check_disk(path: Path) -> str:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} cannot be written to; choose another run_dir")
    with tempfile.TemporaryDirectory(dir=existing, prefix=".doctor-") as folder, locked(Path(folder) / "lock"):
        return f"{existing} has flock, and {in_bytes(shutil.disk_usage(existing).free)} free"


def time_all_reduce(device: torch.device) -> str:
    """Sum a large tensor over all ranks, and return the bus bandwidth. Every rank must call this."""
    ranks, values, times = dist.get_world_size(), torch.empty(REDUCED_BYTES[device.type] // 4, device=device), []
    for _ in range(5):
        values.fill_(1)
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(values)
        if float(values[-1]) != ranks:
            raise InputError("an all-reduce gave a wrong sum; set NCCL_DEBUG=INFO, and have the network looked at")
        times.append(time.perf_counter() - began)
    return f"{in_bytes(2 * (ranks - 1) / ranks * values.nbytes / min(times))}/s between {ranks} ranks on {device.type}"
