"""Works out how a run is going, from the ends of its files alone."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from ..runs.directory import RECORD, RunDirectory
from ..runs.events import ENDS, attempts, is_live
from ..runs.history import HOST, latest_lines, latest_value, step_tokens

State = Literal["queued", "running", "stopped", "finished", "diverged", "failed"]
Line = dict[str, Any]
KILLED = "it was killed, or its node went down"
SLOW_RATIO, DATA_SHARE, ENOUGH_STEPS = 1.2, 0.05, 10
NODE_RANKS = 8


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    state: str
    reason: str


@dataclass
class Status:
    run: str
    state: State = "stopped"
    cause: str | None = None  # of its last attempt's end
    phase: str = "train"
    step: int = 0
    last_step: int | None = None
    seconds_left: float | None = None  # in this phase
    loss: float | None = None
    validation_loss: float | None = None
    tokens_per_second: float | None = None
    checkpoint: int | None = None
    jobs: list[QueuedJob] = field(default_factory=list)
    restarts: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def status_of(run: RunDirectory, jobs: list[QueuedJob]) -> Status:
    status, live, history = Status(str(run.path), jobs=jobs), is_live(run), attempts(run)
    start, saved = history[-1][0] if history else {}, _last_checkpoint(run)
    status.last_step = start.get("last_step", saved.get("run", {}).get("last_step"))
    current = run
    if run.teacher.exists and not run.metrics.exists():
        current, status.phase, saved = run.teacher, "teacher", _last_checkpoint(run.teacher)
        status.last_step = start.get("teacher_steps") or saved.get("run", {}).get("last_step")
    elif run.teacher.exists or saved.get("run", {}).get("teacher"):
        status.phase = "student"
    elif not run.metrics.exists():
        status.phase = "preparing"
    status.checkpoint = saved.get("step")
    _add_figures(status, lines := latest_lines(current.metrics))
    status.validation_loss = latest_value(current.metrics, "val/loss/ntp")

    ends: list[Line] = [
        next((each for each in events if each["event"] in ENDS), {"event": "failed", "cause": KILLED})
        for events in history
    ]
    for end, (following, *_) in zip(ends, history[1:], strict=False):
        status.restarts += [{"time": following["time"], "cause": end["cause"]}] if end["event"] != "finished" else []
    end = ends[-1] if ends else {"event": "finished"}
    if gave_up := [each["cause"] for events in history[-1:] for each in events if each["event"] == "gave up"]:
        known = [end["cause"]] if end["event"] in ("failed", "diverged") and end["cause"] != KILLED else []
        end = {
            "event": "diverged" if end["event"] == "diverged" else "failed",
            "cause": "; ".join(known + gave_up[-1:]),
        }
    at_its_end = current is run and saved and status.checkpoint == status.last_step
    if live or any(job.state == "RUNNING" for job in jobs):
        status.state = "running"
    elif jobs and not (at_its_end and all(job.name.endswith("-report") for job in jobs)):
        status.state = "queued"
    elif at_its_end and not gave_up:
        status.state = "finished"
    elif end["event"] != "finished":
        status.state = end["event"]
    if not live and status.state != "finished":
        status.cause = end.get("cause")

    warned = {each["about"]: each["message"] for events in history for each in events if each["event"] == "warning"}
    status.warnings = [*warned.values(), *_warnings(lines, saved)]
    return status


def _last_checkpoint(run: RunDirectory) -> Line:
    for folder in reversed(run.checkpoint_folders()):
        with suppress(OSError, ValueError):
            return json.loads((folder / RECORD).read_bytes())
    return {}


def _add_figures(status: Status, lines: list[Line]) -> None:
    status.step = lines[-1]["step"] if lines else status.checkpoint or 0
    if speeds := [line["tokens_per_second"] for line in lines[-50:] if line.get("tokens_per_second")]:
        status.loss, status.tokens_per_second = lines[-1].get("loss/ntp"), median(speeds)
        step_seconds = step_tokens(lines)[-1] / median(speeds)
        status.seconds_left = status.last_step and max(0, status.last_step - status.step) * step_seconds


def _warnings(lines: list[Line], saved: Line) -> list[str]:
    found, step = [], saved.get("step", 0)
    if skipped := step - saved.get("updates", 0) + sum("skipped" in line for line in lines if line["step"] > step):
        found.append(f"{skipped:,} steps were skipped, since their gradient spiked or was not finite")
    if len(recent := [line for line in lines[-50:] if HOST in line]) < ENOUGH_STEPS:
        return found
    slow = [line for line in recent if (line["speed/slowest_ratio"] or 0) > SLOW_RATIO]
    suspects = Counter(f"rank {line['speed/slowest_rank']} on {line[HOST]}" for line in slow)
    if recent[-1]["speed/ranks"] > NODE_RANKS:  # a slow node's ranks take turns at being the slowest
        suspects.update(f"node {line[HOST]}" for line in slow)
    for suspect in [name for name, count in suspects.items() if count > 0.8 * len(recent)][:1]:
        ratio = median(line["speed/slowest_ratio"] for line in slow)
        found.append(f"{suspect} is slow: its forward passes take {ratio:.1f}x as long as its peers'")
    seconds = step_tokens(recent)[-1] * sum(1 / line["tokens_per_second"] for line in recent[1:])
    if (share := sum(line["speed/data_wait_seconds"] for line in recent[1:]) / seconds) > DATA_SHARE:
        found.append(f"{share:.0%} of the time goes to waiting for data; see the store, the disk and data.cache_limit")
    return found
