"""Ends a job that hangs, and names the ranks that no longer answer."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist

from ..parallel.mesh import on_rank_zero
from ..runs.directory import RunDirectory
from ..runs.events import blame, record, this_node
from ..training.batches import BatchLoader
from ..training.loop import Callback
from ..training.trainer import Metrics, Trainer

HUNG_STATUS = 124
LONG_SECONDS = 1800  # for work that has not been timed: starting, compiling, validating and saving
LEAST_SECONDS, STEPS, TIMED_STEPS = 120, 10, 3  # otherwise, the limit is that many of the slowest recent steps
POLL_SECONDS = 1
ROLL_CALL_SECONDS = 10


class Watchdog(Callback):
    """Watches one rank. Without `minutes`, its limit follows the measured step time."""

    def __init__(self, minutes: float | None, rank: int, run: RunDirectory | None = None) -> None:
        """`run` is the job's, in the teacher phase too. With it, the ranks that do not answer are named there."""
        self.fixed, self.rank, self.run = minutes and 60 * minutes, rank, run
        self._batches: BatchLoader | None = None
        self._done, self._recent = threading.Event(), deque[float](maxlen=50)
        self._untimed_work = False  # followed the last step, and may still hold up a rank
        self._roll_call: tuple[RunDirectory, Path, list[str]] | None = None

    def __enter__(self) -> Self:
        self._reset(long=True)
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        faulthandler.cancel_dump_traceback_later()

    def on_start(self, trainer: Trainer) -> None:
        nodes, run, self._batches = [""] * dist.get_world_size(), self.run or trainer.run.directory, trainer.batches
        dist.all_gather_object(nodes, this_node())
        self._roll_call = run, run.hangs / on_rank_zero(lambda: time.strftime("%Y%m%d-%H%M%S")), nodes

    def before_step(self, trainer: Trainer) -> None:
        self._reset(long=self._untimed_work or trainer.step + 1 in trainer.run.recipe.speed.profile_steps)

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        recipe = trainer.run.recipe
        self._recent.append(trainer.run.step_tokens / metrics["tokens_per_second"])
        self._untimed_work = trainer.is_due(recipe.validation.every) or trainer.is_due(recipe.checkpoint.every)
        self._reset(long=self._untimed_work)

    def end_step(self, trainer: Trainer) -> None:
        self._reset(long=self._untimed_work or bool(trainer.stop_reason))

    def limit(self, long: bool) -> float:
        measured = STEPS * max(self._recent, default=0)
        return self.fixed or max(measured, LONG_SECONDS if long or len(self._recent) < TIMED_STEPS else LEAST_SECONDS)

    def _reset(self, long: bool) -> None:
        self._waited, self._limit = 0.0, self.limit(long)
        # For a rank that hangs while it holds the GIL, so that our thread cannot run.
        faulthandler.dump_traceback_later(self.limit(long=True) + 4 * ROLL_CALL_SECONDS, exit=True, file=2)

    def _is_overdue(self) -> bool:
        """A download that is being tried again is no hang. The rank that waits for it tells the others by a file."""
        if self._roll_call and self._waited > LEAST_SECONDS / 4:
            with suppress(OSError):
                mark = self._roll_call[0].waiting_mark
                if self._batches and self._batches.is_waiting:
                    mark.touch()
                if self._waited >= self._limit and time.time() - mark.stat().st_mtime < LEAST_SECONDS:
                    return self._waited >= self.limit(long=True)
        return self._waited >= self._limit

    def _watch(self) -> None:
        # Polls are counted, and not the clock, so that a job that was suspended as a whole goes on.
        while not (self._is_overdue() or (self._roll_call and self._roll_call[1].exists())):
            if self._done.wait(POLL_SECONDS):
                return
            self._waited += POLL_SECONDS
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        report = f"rank {self.rank} on {this_node()} made no progress for {self._waited:g} s. It is at:\n{stack}\n"
        os.write(2, report.encode())
        try:
            if self._roll_call:
                self._answer(report, *self._roll_call)
        finally:
            os._exit(HUNG_STATUS)

    def _answer(self, report: str, run: RunDirectory, folder: Path, nodes: list[str]) -> None:
        """Leave this rank's stack and its recent collectives, which also tells the others to, and see who does not."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"stack_{self.rank}").write_text(report)
        with suppress(Exception):
            recorder = "_dump_nccl_trace" if dist.get_backend() == "nccl" else "_dump_fr_trace"
            (folder / f"collectives_{self.rank}").write_bytes(getattr(torch._C._distributed_c10d, recorder)())
        time.sleep(ROLL_CALL_SECONDS if len(nodes) > 1 else 0)
        answered = {path.name for path in folder.iterdir()}
        silent = [rank for rank in range(len(nodes)) if f"stack_{rank}" not in answered]
        named = (
            ", ".join(f"rank {rank} on {nodes[rank]}" for rank in silent[:8]) or "every rank answered, but one hangs"
        )
        cause = f"the job made no progress: {named}{' did not answer' * bool(silent)}; see {folder}"
        if blame(run, nodes[silent[0]] if silent else ""):
            record(run, "failed", cause=cause)
            os.write(2, f"{cause}\n".encode())
        time.sleep(POLL_SECONDS)  # this rank's end takes the others along, and one of them may be writing that
