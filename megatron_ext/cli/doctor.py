"""Runs `foresight doctor`."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError
from megatron_ext.eval.benchmarks.callback import check_evaluation
from megatron_ext.eval.benchmarks.sandbox import Sandbox
from megatron_ext.slurm.preflight import ResourceCheck, check_data, work_left
from megatron_ext.slurm.site import Site

from ..config.model import PerformanceConfig, TransformerConfig
from ..config.recipe import Evaluation, Recipe
from ..engine.backends import resolve_backends
from ..engine.spec import dtype_of
from ..jobs.recipes import load_base
from ..launch import doctor as checks
from ..launch.local import LocalRanks
from ..launch.stopping import StopRequest
from ..launch.watchdog import Watchdog
from ..launch.world import RankInfo, given_rank, join
from ..model.documents import documents_from
from ..runs.directory import RunDirectory
from ..runs.events import this_node

HANG_MINUTES = 5


def doctor(arguments: Namespace) -> None:
    recipe = load_base(arguments.recipe, arguments.overrides) if arguments.recipe else None
    place, failures = given_rank(os.environ), []
    gpus = torch.cuda.device_count() if recipe is None or recipe.parallel.device != "cpu" else 0
    devices = [torch.device("cuda", number) for number in range(gpus)] or [torch.device("cpu")]

    def run(name: str, check: Callable[[], str | None], needed: bool = True) -> bool:
        try:
            verdict, found = "ok", check() or "it works"
        except (InputError, OSError) as error:
            verdict, found = "FAIL" if needed else "note", str(error)
        except RuntimeError as error:  # from CUDA or NCCL
            verdict, found = "FAIL", f"{str(error)[:300]}; run it again with NCCL_DEBUG=INFO"
        if verdict == "FAIL":
            failures.append(name)
        if verdict == "FAIL" or not (place and place.rank):
            print(f"{verdict:4}  {f'{this_node()}: ' * bool(place)}{name}: {found}", flush=True)
        return verdict == "ok"

    wants_gpus = bool(gpus or (recipe and recipe.parallel.device == "cuda"))
    run("driver", lambda: checks.check_driver(checks.driver_cuda(), torch.version.cuda), wants_gpus)
    ours = [devices[place.local_rank % len(devices)]] if place else devices
    computes = all([run("kernel", partial(checks.check_kernel, device)) for device in ours])  # noqa: C419
    run("compiler", checks.check_compiler, wants_gpus or bool(recipe and recipe.speed.compile))
    if computes:
        run(
            "attention",
            partial(_attention, recipe, ours[0]),
            bool(gpus) or not recipe or recipe.parallel.device == "cpu",
        )
        run("all-reduce", partial(_among_launched, place, ours[0]) if place else partial(_all_reduce, devices))
    run("disk", partial(checks.check_disk, RunDirectory(recipe.run_dir).checkpoints if recipe else Path.cwd()))
    if not (place and place.rank):
        evaluation = recipe.evaluation if recipe else Evaluation()
        run("sandbox", Sandbox(evaluation.code_seconds).check, evaluation.allow_code)
        if recipe:
            run("data, access and space", partial(_inputs, recipe))
        if evaluation.tasks:
            run("benchmarks", partial(check_evaluation, evaluation))
    if dist.is_initialized():
        dist.destroy_process_group()
    if failures:
        raise InputError(f"this would fail later: {', '.join(failures)}")


def _attention(recipe: Recipe | None, device: torch.device) -> str:
    """Run the back end that a job would choose, which for some compiles it."""
    shape = recipe.model if recipe else TransformerConfig(dim=1024, layers=1, heads=8)
    dtype = dtype_of(recipe.train.precision if recipe else "bf16")
    backend = resolve_backends(recipe.speed if recipe else PerformanceConfig(), device, dtype, [shape]).attention
    heads = torch.ones(256, 2, shape.head_size, dtype=dtype, device=device)
    try:
        attended = documents_from(torch.arange(256)[None] % 100 == 0, backend, device)(
            heads, heads, heads, torch.nn.Module()
        )
    except Exception as error:  # each kernel's package has its own
        raise InputError(f"{backend} fails ({str(error)[:200]}); install it again, or set speed.attention") from None
    if not torch.allclose(attended.float(), torch.ones((), device=device), atol=0.02):
        raise InputError(f"{backend} gives wrong values; set speed.attention to another")
    return backend


def _among_launched(place: RankInfo, device: torch.device) -> str:
    with Watchdog(HANG_MINUTES, place.rank):
        return checks.time_all_reduce(join(place, device.type, HANG_MINUTES))


def _all_reduce(devices: list[torch.device]) -> str:
    with closing(LocalRanks()) as ranks, tempfile.NamedTemporaryFile("r") as file:
        size = len(devices) if devices[0].type == "cuda" else 2
        ranks.run(partial(_write_bandwidth, Path(file.name)), size, devices[0].type, HANG_MINUTES, None)
        return file.read()


def _write_bandwidth(file: Path, device: torch.device, _: StopRequest) -> None:
    with Watchdog(HANG_MINUTES, dist.get_rank()):
        found = checks.time_all_reduce(device)
    if dist.get_rank() == 0:
        file.write_text(found)


def _inputs(recipe: Recipe) -> str:
    """Open the data or its sources and tokenizer, gated ones too, and add up what the run will write."""
    check_data(recipe, work := work_left(recipe))
    resources = ResourceCheck(Site())
    resources.add_data(recipe, work.data)
    resources.add_space(recipe, work)
    return "all can be read, and the disk holds the run"
