"""Runs `foresight status`."""

import json
import subprocess
import time
from argparse import Namespace
from dataclasses import asdict
from datetime import timedelta

from data_pipeline.errors import InputError
from megatron_ext.slurm.queue import in_queue, submitted

from ..monitoring.status import QueuedJob, State, Status, status_of
from ..runs.directory import RunDirectory

SLURM_SECONDS = 3
PRECEDENCE: tuple[State, ...] = ("running", "queued", "failed", "diverged", "stopped", "finished")  # for a study


def status(arguments: Namespace) -> None:
    folder = RunDirectory(arguments.folder)
    members = folder.members()
    if not (members or folder.exists or folder.lock.exists() or folder.slurm.exists()):
        raise InputError(f"{folder.path} is no run or study")
    teachers = [RunDirectory(path) for path in sorted(folder.path.glob("teachers/*"))] if members else []
    ids = {run: submitted(run.slurm) for run in (folder, *teachers, *members)}
    queue: dict[str, QueuedJob] = {}
    warnings = []
    try:
        queue = in_queue(SLURM_SECONDS) if any(ids.values()) else {}
    except (InputError, subprocess.TimeoutExpired):
        warnings = ["Slurm does not answer here, so jobs in its queue are not shown"]
    whole, *runs = (
        status_of(run, [queue[job] for job in sorted(ours & queue.keys(), key=int)]) for run, ours in ids.items()
    )
    if runs:
        states = {each.state for each in runs} | ({whole.state} if whole.jobs else set())
        last_steps = [each.last_step for each in runs if each.last_step is not None]
        whole = Status(whole.run, min(states, key=PRECEDENCE.index), phase="study", jobs=whole.jobs)
        whole.step, whole.last_step = (
            sum(each.step for each in runs),
            sum(last_steps) if len(last_steps) == len(runs) else None,
        )
        whole.warnings = [f"{each.run}: {warning}" for each in runs for warning in each.warnings]
    whole.warnings += warnings
    if arguments.json:
        print(json.dumps(asdict(whole) | ({"runs": list(map(asdict, runs))} if runs else {})))
    else:
        print("\n".join([*map(_headline, runs), *_describe(whole)]))


def _headline(status: Status) -> str:
    progress = f"step {status.step:,}" + (f" of {status.last_step:,}" if status.last_step is not None else "")
    if status.seconds_left:
        progress += f", {timedelta(seconds=round(status.seconds_left))} left"
    loss = f", loss {status.loss:.3f}" if status.loss is not None else ""
    return f"{status.run}: {status.state} ({status.phase}), {progress}{loss}"


def _describe(status: Status) -> list[str]:
    rows = [
        ("cause", status.cause),
        ("validation", status.validation_loss and f"loss {status.validation_loss:.3f}"),
        ("speed", status.tokens_per_second and f"{status.tokens_per_second:,.0f} tokens a second"),
        ("checkpoint", status.checkpoint and f"step {status.checkpoint:,}"),
        *(
            ("job", f"{job.id} {job.name}: {job.state.lower()}" + f" ({job.reason})" * (job.reason != "None"))
            for job in status.jobs
        ),
        ("restarts", len(status.restarts)),
        *(
            ("", f"{time.strftime('%F %T', time.localtime(each['time']))}  {each['cause']}")
            for each in status.restarts[-5:]
        ),
        *(("WARNING", warning) for warning in status.warnings),
    ]
    return [_headline(status), *(f"  {name:11} {text}" for name, text in rows if text)]
