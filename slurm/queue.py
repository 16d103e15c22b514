"""Submits one run: writes a numbered folder under the run's `slurm/`, and puts its jobs in the queue."""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import InputError
from megatron_ext.config.recipe import Recipe
from megatron_ext.runs.directory import RunDirectory

from .scripts import BESIDE, Script

JOBS = "jobs"


def next_folder(submissions: Path) -> Path:
    """Return a new folder each time, since queued jobs still read the recipe that they were submitted with."""
    numbers = [int(path.name) for path in submissions.glob("*") if path.name.isdecimal()]
    return submissions / str(max(numbers, default=0) + 1)


def queued_jobs(submissions: Path) -> list[str]:
    """Return the jobs of the run's earlier submissions that are still pending or running, oldest first."""
    ours = [job for file in submissions.glob(f"*/{JOBS}") for job in file.read_text().split()]
    if not ours:
        return []
    return sorted(set(ours) & set(_slurm("squeue", "--noheader", "--all", "--format=%F").split()), key=int)


@dataclass(frozen=True)
class Submission:
    """Holds a chain of scripts, each of which starts when the one before it has succeeded."""

    recipe: Recipe
    folder: Path
    scripts: list[Script]

    def check(self) -> None:
        """Ask Slurm whether it accepts the account, the partition, the time and the nodes."""
        for script in self.scripts:
            _slurm("sbatch", "--test-only", stdin=script.text)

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
                jobs.append(_slurm("sbatch", "--parsable", *dependency, str(path)).strip().split(";")[0])
            (self.folder / JOBS).write_text("".join(f"{job}\n" for job in jobs))
        except BaseException:
            if jobs:
                _slurm("scancel", *jobs)
            raise
        names = ", ".join(f"{job} ({script.name})" for job, script in zip(jobs, self.scripts, strict=True))
        print(f"Queued {names}. Scripts and logs: {self.folder}")
        return jobs


def _slurm(*command: str, stdin: str = "") -> str:
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not on the PATH; submit from a Slurm login node, or use --dry-run")
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"Slurm refused: {' '.join(done.stderr.split())}; check the site file and the layout")
    return done.stdout
