"""`foresight study`, on this machine."""

import shlex
import time
from argparse import Namespace
from contextlib import closing

from data_pipeline.errors import InputError

from ..jobs.phases import train_job
from ..jobs.study import load_study, train_study
from ..launch.local import LocalRanks
from ..monitoring.progress import say
from ..planning.estimate import Estimator
from ..planning.hardware import local_hardware
from ..planning.layouts import fit_to_this_machine
from .train import callbacks


def study(arguments: Namespace) -> None:
    if arguments.site or arguments.nodes:
        raise InputError("--site and --nodes go with --submit")
    began, estimator = time.time(), Estimator(local_hardware())
    loaded = load_study(
        arguments.recipe, arguments.overrides, lambda recipe: fit_to_this_machine(recipe, None, estimator)
    )
    missing = [(recipe, teacher) for recipe, teacher in loaded.runs if not loaded.is_finished(recipe)]
    say(f"{len(loaded.runs) - len(missing)} of the study's {len(loaded.runs)} runs are finished, teachers included")
    if arguments.dry_run:
        say("\n".join(f"to do: {recipe.run_dir}" for recipe, _ in missing) or "Nothing is missing.")
        return
    for dataset in loaded.pending_data():
        dataset.make()
    with closing(LocalRanks()) as ranks:
        failed = train_study(missing, lambda recipe: train_job(recipe, callbacks(), ranks, began))
    if failed:
        raise InputError(f"{len(failed)} of the study's runs failed: {', '.join(failed)}")
    report = shlex.join(["foresight", "report", loaded.base.run_dir, "--out", f"{loaded.base.run_dir}/report.html"])
    say(f"\nThe study is finished. To compare its runs:\n  {report}")
