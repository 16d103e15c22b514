"""Asks Slurm about a run's jobs, and gives it commands."""

import shutil
import subprocess
import time
from pathlib import Path

from data_pipeline.errors import InputError
from megatron_ext.monitoring.status import QueuedJob

JOBS = "jobs"  # in a submission's folder, the ids of its jobs
ATTEMPTS = 4
BUSY = ("Unable to contact slurm controller", "Socket timed out", "temporarily unavailable")


def slurm(*command: str, stdin: str = "", timeout: float | None = None) -> str:
    """Run a command. Without a `timeout`, outlast a busy controller, unless a second try might queue a job twice."""
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]} is not on the PATH; submit from a Slurm login node, or use --dry-run")
    for attempt in range(1 if timeout or "--parsable" in command else ATTEMPTS):
        time.sleep(2**attempt - 1)
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout)
        if not done.returncode:
            return done.stdout
        if not any(sign in done.stderr for sign in BUSY):
            break
    raise InputError(f"Slurm refused: {' '.join(done.stderr.split())}; check the site file and the layout")


def submitted(submissions: Path) -> set[str]:
    return {job for file in submissions.glob(f"*/{JOBS}") for job in file.read_text().split()}


def in_queue(timeout: float | None = None) -> dict[str, QueuedJob]:
    """Return the jobs that are pending or running, by id. An array counts as running if any of its tasks is."""
    lines = slurm("squeue", "--noheader", "--all", "--format=%F|%T|%r|%j", timeout=timeout).splitlines()
    rows = sorted((line.split("|", 3) for line in lines if line.count("|") > 2), key=lambda row: row[1] == "RUNNING")
    return {job: QueuedJob(job, name, state, reason) for job, state, reason, name in rows}


def queued_jobs(submissions: Path) -> list[str]:
    """Return the jobs of the run's earlier submissions that are still pending or running, oldest first."""
    return sorted(ours & in_queue().keys(), key=int) if (ours := submitted(submissions)) else []
