"""Stops all ranks at the same saved step, on a signal or at the deadline."""

import signal
import time

import torch
import torch.distributed as dist

from data_pipeline.errors import Stopped

from ..training.loop import Callback
from ..training.trainer import Metrics, Trainer

SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
REASONS = ("", "train.max_minutes", *(each.name for each in SIGNALS))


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
