"""Ends a rank that makes no progress, and prints its stack."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from typing import Self

from ..training.loop import Callback
from ..training.trainer import Metrics, Trainer

HUNG_STATUS = 124
GRACE_SECONDS = 3  # for the other ranks to show their stacks, before this one's end takes them along


class Watchdog(Callback):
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
