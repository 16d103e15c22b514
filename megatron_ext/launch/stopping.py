"""Stops ranks: all at the same saved step on a signal or at the deadline, and one alone if it hangs."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from typing import Self

import torch
import torch.distributed as dist

from data_pipeline.errors import Stopped

from ..training.loop import Callback
from ..training.trainer import Metrics, Trainer

SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
REASONS = ("", "train.max_minutes", *(each.name for each in SIGNALS))
HUNG_STATUS = 124
GRACE_SECONDS = 3  # for the other ranks to show their stacks, before this one's end takes them along


class StopRequest(Callback):
    def __init__(self, deadline: float | None = None) -> None:
        """Catch the signals, so that they no longer end this process. `deadline` is in seconds since the epoch."""
        self.deadline, self._reason = deadline, ""
        for each in SIGNALS:
            signal.signal(each, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # the launcher holds them back while a rank starts

    def reason(self, margin: float = 0) -> str:
        """Return this rank's reason to stop, or an empty string. `margin` is how long the next work would take."""
        late = self.deadline is not None and time.time() + margin > self.deadline
        return self._reason or REASONS[late]

    def agreed(self, device: torch.device, margin: float = 0) -> str:
        """Return the reason to stop, the same on all ranks. Every rank must call this."""
        number = torch.tensor(REASONS.index(self.reason(margin)), device=device)
        if dist.get_world_size() > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return REASONS[int(number)]

    def obey(self, device: torch.device) -> None:
        """Raise `Stopped` if any rank has a reason to. Every rank must call this, when nothing is unsaved."""
        if reason := self.agreed(device):
            raise Stopped(f"Stopped on {reason}")

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self._step_seconds = trainer.run.step_tokens / metrics["tokens_per_second"]

    def end_step(self, trainer: Trainer) -> None:
        trainer.stop_reason = self.agreed(trainer.mesh.device, margin=self._step_seconds)

    def _note(self, number: int, _: object) -> None:
        self._reason = signal.Signals(number).name


class Watchdog(Callback):
    """Ends a rank that makes no progress, and prints its stack."""

    def __init__(self, seconds: float, rank: int) -> None:
        self.seconds, self.rank = seconds, rank
        self._done = threading.Event()

    def __enter__(self) -> Self:
        self.reset()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        faulthandler.cancel_dump_traceback_later()

    def reset(self) -> None:
        self._due = time.monotonic() + self.seconds
        # For a rank that hangs while it holds the GIL, so that our thread cannot run.
        faulthandler.dump_traceback_later(self.seconds + 2 * GRACE_SECONDS, exit=True, file=2)

    def before_step(self, trainer: Trainer) -> None:
        self.reset()

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self.reset()

    on_end = before_step

    def _watch(self) -> None:
        while (left := self._due - time.monotonic()) > 0:
            if self._done.wait(left):
                return
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        os.write(2, f"rank {self.rank} made no progress for {self.seconds:g} s. It is at:\n{stack}\n".encode())
        time.sleep(GRACE_SECONDS)
        os._exit(HUNG_STATUS)
