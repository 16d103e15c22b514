"""Shows a run's progress: a bar on a terminal, plain lines anywhere else."""

import re
import sys
import time
from collections.abc import Mapping
from functools import partial

from tqdm import tqdm

LINE_SECONDS = 10


def say(message: str) -> None:
    tqdm.write(message, file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    tqdm.write(f"WARNING: {message}", file=sys.stderr)


def in_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


class Progress:
    def __init__(self, label: str, first_step: int, last_step: int) -> None:
        self.label, self.first_step, self.last_step = label, first_step, last_step
        self.started = self.said_at = time.monotonic()
        self.bar = None
        if sys.stdout.isatty():
            layout = "{desc} {n_fmt}/{total_fmt} |{bar:20}| {remaining} left{postfix}"
            line = partial(tqdm, file=sys.stdout, dynamic_ncols=True)
            self.bar = line(desc=label, initial=first_step - 1, total=last_step, bar_format=layout)
            self.losses = line(bar_format="  {desc}", leave=False)

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        speed, losses = f"{metrics['tokens_per_second']:,.0f} tok/s", _losses(metrics, "")
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(speed, refresh=False)
            self.losses.set_description_str(losses, refresh=bool(self.bar.update()))
        elif step in (self.first_step, self.last_step) or now > self.said_at + LINE_SECONDS:
            left = (now - self.started) / (step - self.first_step + 1) * (self.last_step - step)
            say(f"{self.label} {step}/{self.last_step}  {tqdm.format_interval(left)} left  {speed}  {losses}")
            self.said_at = now
        if "val/loss" in metrics:
            tasks = (f"  {key} {value:.3g}" for key, value in metrics.items() if re.fullmatch(r"task/\w+", key))
            say(f"{self.label} {step}/{self.last_step}  validation  {_losses(metrics, 'val/')}{''.join(tasks)}")

    def close(self) -> None:
        if self.bar is not None:
            self.losses.close()
            self.bar.close()


def _losses(metrics: Mapping[str, float], prefix: str) -> str:
    terms = [key.removeprefix("loss/") for key in metrics if key.startswith("loss/")]
    return "  ".join(f"{term} {metrics[f'{prefix}loss/{term}']:.3f}" for term in terms)
