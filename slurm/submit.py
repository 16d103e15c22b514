"""Queues what a recipe, or a study, still needs. Each submission is a numbered folder under its run's `slurm/`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from data_pipeline.errors import InputError
from megatron_ext.config.recipe import Recipe
from megatron_ext.eval.benchmarks.callback import check_evaluation
from megatron_ext.jobs.study import Study
from megatron_ext.runs.directory import RunDirectory

from .preflight import ResourceCheck, Work, check_data, work_left
from .queue import JOBS, queued_jobs, slurm
from .scripts import BESIDE, Script, Scripts
from .site import Site

REPORTS = "report"  # keeps a study's report submissions apart from those that make its data


def next_folder(submissions: Path) -> Path:
    """Return a new folder each time, since queued jobs still read the recipe that they were submitted with."""
    numbers = [int(path.name) for path in submissions.glob("*") if path.name.isdecimal()]
    return submissions / str(max(numbers, default=0) + 1)


@dataclass(frozen=True)
class Submission:
    """Holds a chain of scripts, each of which starts when the one before it has succeeded."""

    recipe: Recipe
    folder: Path
    scripts: list[Script]

    def check(self) -> None:
        """Ask Slurm whether it accepts the account, the partition, the time and the nodes."""
        for script in self.scripts:
            slurm("sbatch", "--test-only", stdin=script.text)

    def write(self) -> list[Path]:
        self.folder.mkdir(parents=True)
        RunDirectory(self.folder).write_recipe(self.recipe)
        paths = [self.folder / f"{number}-{script.name}.sbatch" for number, script in enumerate(self.scripts, 1)]
        for path, script in zip(paths, self.scripts, strict=True):
            path.write_text(script.text)
            if script.name == "evaluate":
                (self.folder / BESIDE).write_text(script.text)
        return paths

    def show(self) -> None:
        paths = self.write()
        print(f"Wrote {len(paths)} scripts and the recipe to {self.folder}:")
        for path, script in zip(paths, self.scripts, strict=True):
            print(f"  {path.name:19} {script.summary}")
        print("Nothing was queued. To queue them by hand:")
        for number, path in enumerate(paths):
            print(f"  job=$(sbatch --parsable {'--dependency=afterok:$job ' * bool(number)}{shlex.quote(str(path))})")

    def queue(self, after: Sequence[str] = ()) -> list[str]:
        """Queue all the jobs and return their ids. If one fails to queue, cancel the others."""
        jobs: list[str] = []
        try:
            for path in self.write():
                dependency = [f"--dependency=afterok:{':'.join(jobs[-1:] or after)}"] if jobs or after else []
                jobs.append(slurm("sbatch", "--parsable", *dependency, str(path)).strip().split(";")[0])
            (self.folder / JOBS).write_text("".join(f"{job}\n" for job in jobs))
        except BaseException:
            if jobs:
                slurm("scancel", *jobs)
            raise
        names = ", ".join(f"{job} ({script.name})" for job, script in zip(jobs, self.scripts, strict=True))
        print(f"Queued {names}. Scripts and logs: {self.folder}")
        return jobs


def submit_recipe(site: Site, recipe: Recipe, dry_run: bool) -> None:
    work = work_left(recipe)
    if not (submission := _submission(site, recipe, work, report=True)).scripts:
        print(f"{recipe.run_dir} is finished; nothing was queued.")
        return
    if dry_run:  # show first, so that the scripts can be read where the checks cannot pass
        submission.show()
    elif jobs := queued_jobs(RunDirectory(recipe.run_dir).slurm):
        raise InputError(f"run_dir: {recipe.run_dir} has jobs in the queue; wait, or `scancel {' '.join(jobs)}`")
    check_data(recipe, work)
    check_evaluation(recipe.evaluation)
    resources = ResourceCheck(site)
    resources.add_data(recipe, work.data)
    resources.add_run(recipe, work)
    if not dry_run:
        submission.check()
        submission.queue()


def submit_study(site: Site, study: Study, dry_run: bool) -> None:
    resources, data = ResourceCheck(site), study.pending_data()
    # These map a folder to the job that its dependants wait for, or to its unqueued submission and dependencies.
    last_job: dict[str, str] = {}
    planned: dict[str, tuple[Submission, list[str]]] = {}

    def is_queued(recipe: Recipe) -> bool:
        if jobs := queued_jobs(RunDirectory(recipe.run_dir).slurm):
            last_job[recipe.run_dir] = jobs[-1]
            print(f"{recipe.run_dir} is in the queue already")
        return bool(jobs)

    if data and not is_queued(study.base):
        check_data(study.base, work := Work(data, False, False, False), teacher_is_coming=True)
        resources.add_data(study.base, data)
        planned[study.base.run_dir] = _submission(site, study.base, work), []
    for recipe, teacher in study.runs:
        waits_for = [each.run_dir for each in (study.base, teacher) if each and each.run_dir in last_job | planned]
        if is_queued(recipe) or study.is_finished(recipe):
            continue
        work = Work([], False, True, True, bool(recipe.evaluation.tasks)) if waits_for else work_left(recipe)
        work = replace(work, export=not recipe.data.reverse)
        resources.add_run(recipe.model_copy(update={"data": study.base.data}) if data else recipe, work, teacher)
        planned[recipe.run_dir] = _submission(site, recipe, work), waits_for

    if planned:
        check_evaluation(study.base.evaluation)
        ends = [recipe.run_dir for recipe, _ in study.runs if recipe.run_dir in last_job | planned]
        scripts = Scripts(site, study.base, next_folder(RunDirectory(study.base.run_dir).slurm / REPORTS))
        planned[REPORTS] = Submission(study.base, scripts.folder, [scripts.report()]), ends

    for submission, _ in planned.values():
        submission.show() if dry_run else submission.check()
    for folder, (submission, waits_for) in () if dry_run else planned.items():
        last_job[folder] = submission.queue([last_job[each] for each in waits_for])[-1]
    if not dry_run:
        RunDirectory(study.base.run_dir).write_members(recipe.run_dir for recipe, _ in study.runs)
    if not planned:
        print("Nothing is missing, so nothing was queued.")


def _submission(site: Site, recipe: Recipe, work: Work, report: bool = False) -> Submission:
    scripts = Scripts(site, recipe, next_folder(RunDirectory(recipe.run_dir).slurm))
    chain = scripts.data(site.prepare_jobs) if work.data else []
    chain += [scripts.training(phase) for phase in ("teacher", "student") if getattr(work, phase)]
    chain += [scripts.export()] * work.export + [scripts.evaluation()] * work.evaluation
    return Submission(recipe, scripts.folder, chain + [scripts.report()] * (report and bool(chain)))
