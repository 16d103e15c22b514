"""A signal or a deadline, on any one rank, makes all ranks save the same step and stop."""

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
        """From here on, the signals no longer end this process. The deadline is in seconds since the epoch."""
        self.deadline, self._reason = deadline, ""
        for each in SIGNALS:
            signal.signal(each, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # the launcher holds them back while a rank starts

    def reason(self, margin: float = 0) -> str:
        """Empty if this rank sees none. `margin` is how long the next piece of work would take."""
        late = self.deadline is not None and time.time() + margin > self.deadline
        return self._reason or REASONS[late]

    def agreed(self, device: torch.device, margin: float = 0) -> str:
        """Every rank must call this, and all get the same answer."""
        number = torch.tensor(REASONS.index(self.reason(margin)), device=device)
        if dist.get_world_size() > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return REASONS[int(number)]

    def obey(self, device: torch.device) -> None:
        """Every rank must call this, at a point where nothing is unsaved."""
        if reason := self.agreed(device):
            raise Stopped(f"Stopped on {reason}")

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self._step_seconds = trainer.run.step_tokens / metrics["tokens_per_second"]

    def end_step(self, trainer: Trainer) -> None:
        trainer.stop_reason = self.agreed(trainer.mesh.device, margin=self._step_seconds)

    def _note(self, number: int, _: object) -> None:
        self._reason = signal.Signals(number).name
