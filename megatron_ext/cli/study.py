"""`foresight study`, on this machine."""

import shlex
import sys
import time
from argparse import Namespace

from data_pipeline.errors import InputError

from ..planning.estimate import Estimator
from ..planning.hardware import local_hardware
from ..training.progress import say
from ..training.study import load_study
from .train import fit_to_this_machine, train_recipe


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
    failed: list[str] = []
    for number, (recipe, teacher) in enumerate(missing, 1):
        say(f"\nRun {number} of {len(missing)}: {recipe.run_dir}")
        try:
            if teacher and teacher.run_dir in failed:
                raise InputError("its teacher failed")
            train_recipe(recipe, began)
        except InputError as error:  # one diverged run is no reason to lose the night
            print(f"error: {error}", file=sys.stderr)
            failed.append(recipe.run_dir)
    if failed:
        raise InputError(f"{len(failed)} of the study's runs failed: {', '.join(failed)}")
    report = shlex.join(["foresight", "report", loaded.base.run_dir, "--out", f"{loaded.base.run_dir}/report.html"])
    say(f"\nThe study is finished. To compare its runs:\n  {report}")
