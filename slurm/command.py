"""`foresight submit`, and `foresight study --submit`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from data_pipeline.errors import InputError
from megatron_ext.config.loading import load_recipe
from megatron_ext.config.recipe import Recipe
from megatron_ext.training.evaluating import check_evaluation
from megatron_ext.training.study import load_study

from .preflight import Needs, Work, check_data, work_left
from .queue import Submission, next_folder, queued_jobs
from .scripts import Scripts
from .site import Site, load_site

REPORTS = "slurm/report"  # under a study's folder, apart from the jobs that make its data


def submit(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    recipe = site.fit(load_recipe(arguments.recipe, arguments.overrides), arguments.nodes)
    work = work_left(recipe)
    if not (submission := _submission(site, recipe, work, report=True)).scripts:
        print(f"{recipe.run_dir} is finished; nothing was queued.")
        return
    if arguments.dry_run:  # first, so that the scripts can be read where the checks cannot pass
        submission.show()
    elif jobs := queued_jobs(Path(recipe.run_dir)):
        raise InputError(f"run_dir: {recipe.run_dir} has jobs in the queue; wait, or `scancel {' '.join(jobs)}`")
    check_data(recipe, work)
    check_evaluation(recipe)
    needs = Needs(site)
    needs.add_data(recipe, work.data)
    needs.add_run(recipe, work)
    if not arguments.dry_run:
        submission.check()
        submission.queue()


def submit_study(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    study = load_study(arguments.recipe, arguments.overrides, lambda recipe: site.fit(recipe, arguments.nodes))
    needs, data = Needs(site), study.pending_data()
    # By folder: the job that a dependant waits for, or what is yet to be queued and whose jobs it waits for.
    last_job: dict[str, str] = {}
    planned: dict[str, tuple[Submission, list[str]]] = {}

    def is_queued(recipe: Recipe) -> bool:
        if jobs := queued_jobs(Path(recipe.run_dir)):
            last_job[recipe.run_dir] = jobs[-1]
            print(f"{recipe.run_dir} is in the queue already")
        return bool(jobs)

    if data and not is_queued(study.base):
        check_data(study.base, work := Work(data, False, False, False), teacher_is_coming=True)
        needs.add_data(study.base, data)
        planned[study.base.run_dir] = _submission(site, study.base, work), []
    for recipe, teacher in study.runs:
        waits_for = [each.run_dir for each in (study.base, teacher) if each and each.run_dir in last_job | planned]
        if is_queued(recipe) or study.is_finished(recipe):
            continue
        work = Work([], False, True, True, bool(recipe.evaluation.tasks)) if waits_for else work_left(recipe)
        work = replace(work, export=not recipe.data.reverse)
        needs.add_run(recipe.model_copy(update={"data": study.base.data}) if data else recipe, work, teacher)
        planned[recipe.run_dir] = _submission(site, recipe, work), waits_for

    if planned:
        check_evaluation(study.base)
        ends = [recipe.run_dir for recipe, _ in study.runs if recipe.run_dir in last_job | planned]
        scripts = Scripts(site, study.base, next_folder(Path(study.base.run_dir) / REPORTS))
        planned[REPORTS] = Submission(study.base, scripts.folder, [scripts.report()]), ends

    for submission, _ in planned.values():
        submission.show() if arguments.dry_run else submission.check()
    for folder, (submission, waits_for) in () if arguments.dry_run else planned.items():
        last_job[folder] = submission.queue([last_job[each] for each in waits_for])[-1]
    if not planned:
        print("Nothing is missing, so nothing was queued.")


def _submission(site: Site, recipe: Recipe, work: Work, report: bool = False) -> Submission:
    scripts = Scripts(site, recipe, next_folder(Path(recipe.run_dir)))
    chain = scripts.data(site.prepare_jobs) if work.data else []
    chain += [scripts.training(stage) for stage in ("teacher", "student") if getattr(work, stage)]
    chain += [scripts.export()] * work.export + [scripts.evaluation()] * work.evaluation
    return Submission(recipe, scripts.folder, chain + [scripts.report()] * (report and bool(chain)))
