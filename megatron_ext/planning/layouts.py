"""The layouts in which a job can use a number of GPUs, and the choice among them."""

from collections.abc import Collection
from contextlib import suppress
from itertools import product
from operator import attrgetter
from typing import Any

import torch

from data_pipeline.errors import InputError

from ..config.checks import check_recipe, check_row_length, check_tensor_split
from ..config.recipe import Recipe
from ..launch.world import RankInfo, fit_to_world
from ..monitoring.progress import warn
from .estimate import Estimate, Estimator, Untraceable
from .hardware import local_hardware
from .job_spec import JobSpec

MAX_PP = 16
RECOMPUTE = ("none", "selective", "layer")
LAYOUT_KEYS = ("tp", "pp", "zero", "sequence", "schedule", "split", "recompute")
CLOSE = 0.01  # estimates within this share of the fastest count as equal, and the simplest of those is taken


def ranked_layouts(job: JobSpec, gpus: int, estimator: Estimator, vary: Collection[str]) -> list[Estimate]:
    """List the layouts over the keys `vary`, fastest first, each with the least recomputation that fits."""
    fits = []
    for candidate in _possible(job, gpus, estimator.hardware.gpus_per_node, vary):
        for recompute in RECOMPUTE if "recompute" in vary else [job.recipe.speed.recompute]:
            each = candidate.changed(speed={"recompute": recompute})
            if _peak_bytes(each, estimator) <= estimator.hardware.usable_bytes:
                fits.append(estimator(each))
                break
    return sorted(fits, key=lambda fit: fit.step_seconds)


def best_layout(job: JobSpec, gpus: int, estimator: Estimator) -> JobSpec:
    """Keep what the recipe sets, and choose the rest. If nothing fits the memory, take what needs the least."""
    fixed = job.recipe.parallel.model_fields_set | job.recipe.speed.model_fields_set
    vary = [key for key in LAYOUT_KEYS if key not in fixed]
    candidates = _possible(job, gpus, estimator.hardware.gpus_per_node, vary)
    if not candidates:
        layout, rows = job.recipe.parallel, job.recipe.train.global_batch
        given = [f"parallel.{key}={getattr(layout, key)}" for key in ("tp", "pp", "zero") if key not in vary]
        raise InputError(
            f"parallel: no layout{' with ' * bool(given)}{', '.join(given)} divides {gpus} GPUs, the model and "
            f"train.global_batch ({rows}); change one of those"
        )
    try:
        fits = [fit.job for fit in ranked_layouts(job, gpus, estimator, vary)]
    except Untraceable as error:
        warn(f"{error}. The simplest layout is taken; set parallel.dp to choose your own")
        return _simplest(candidates)
    if not fits:
        least = {"recompute": "layer"} if "recompute" in vary else {}
        return min((each.changed(speed=least) for each in candidates), key=lambda each: _peak_bytes(each, estimator))
    times = [sum(estimator(phase).step_seconds * (phase.steps or 1) for phase in fit.phases().values()) for fit in fits]
    return _simplest([fit for fit, time in zip(fits, times, strict=True) if time <= (1 + CLOSE) * min(times)])


def _simplest(jobs: list[JobSpec]) -> JobSpec:
    return min(jobs, key=attrgetter("recipe.parallel.pp", "recipe.parallel.tp", "recipe.parallel.zero"))


def _peak_bytes(job: JobSpec, estimator: Estimator) -> int:
    """Return the most that a rank holds in any phase, since a teacher inherits its student's layout."""
    return max(estimator(phase).peak_bytes for phase in job.phases().values())


def on_gpus(recipe: Recipe, gpus: int, estimator: Estimator, may_leave_some: bool = False) -> Recipe:
    """Give a recipe its best layout for `gpus` or, where none divides them and that is allowed, for a few less."""
    job = JobSpec.of(recipe)
    for count in range(gpus, 1, -1) if may_leave_some else ():
        with suppress(InputError):
            return best_layout(job, count, estimator).recipe
    return best_layout(job, 1 if may_leave_some else gpus, estimator).recipe


def _possible(job: JobSpec, gpus: int, node: int, vary: Collection[str]) -> list[JobSpec]:
    layout, train = job.recipe.parallel, job.recipe.train
    found, refusals = [], []
    options: dict[str, Any] = {
        "pp": range(1, MAX_PP + 1),
        "tp": [tp for tp in range(1, node + 1) if node % tp == 0 or gpus <= node],
        "schedule": ("1f1b", "dualpipev"),
        "zero": (1, 2, 3),
    }
    for values in product(*(each if key in vary else [getattr(layout, key)] for key, each in options.items())):
        keys = dict(zip(options, values, strict=True))
        dp, spare = divmod(gpus, keys["tp"] * keys["pp"])
        needless_schedule = keys["pp"] == 1 and keys["schedule"] != "1f1b" and "schedule" in vary
        needless_zero = dp == 1 and keys["zero"] > 1 and "zero" in vary
        if spare or needless_schedule or needless_zero or train.global_batch % dp:
            continue
        micro_batch = max(size for size in range(1, train.micro_batch + 1) if train.global_batch // dp % size == 0)
        if "sequence" in vary:
            keys["sequence"] = keys["tp"] > 1 and micro_batch * job.seq_len % keys["tp"] == 0
        keys |= {"dp": dp, "split": None if "split" in vary else layout.split}
        candidate = job.changed(parallel=keys, train={"micro_batch": micro_batch})
        try:
            check_recipe(candidate.recipe)
            check_row_length(candidate.recipe, job.seq_len)
            check_tensor_split(job.teacher or job.model, keys["tp"])
        except InputError:
            continue
        try:
            candidate.phases()
        except InputError as error:
            refusals.append(error)
        else:
            found.append(candidate)
    if refusals and not found:  # the teacher's keys are at fault
        raise refusals[0]
    return found


def fit_to_this_machine(recipe: Recipe, place: RankInfo | None, estimator: Estimator | None = None) -> Recipe:
    """Choose the layout. On GPUs, a recipe that does not set `parallel.dp` gets the best one that its keys allow."""
    gpus, layout, given_ranks = torch.cuda.device_count(), recipe.parallel, place.size if place else None
    # With too few GPUs for the recipe's own keys, `fit_to_world` has the better advice.
    if gpus and layout.device != "cpu" and layout.dp is None and layout.ranks <= (given_ranks or gpus):
        estimator = estimator or Estimator(local_hardware(place.per_node if place else None))
        recipe = on_gpus(recipe, given_ranks or gpus, estimator, may_leave_some=place is None)
    return fit_to_world(recipe, given_ranks, gpus)
