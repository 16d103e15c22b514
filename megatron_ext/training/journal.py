"""Rank 0's record of a run: its recipe, `metrics.jsonl`, and what it prints."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from data_pipeline.atomic import write_file

from .progress import Progress, say
from .run import Run


class Journal:
    def __init__(self, run: Run, label: str, resumed_step: int) -> None:
        self.run, self.label, self.order = run, label, run.order()
        run.folder.mkdir(parents=True, exist_ok=True)
        recipe = yaml.safe_dump(run.recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_file(run.folder / "recipe.yaml", recipe.encode())
        (run.folder / "tokenizer").mkdir(exist_ok=True)
        for name, content in run.mixture.sources[0].dataset.tokenizer().files().items():
            write_file(run.folder / "tokenizer" / name, content)
        _drop_steps_after(run.folder / "metrics.jsonl", resumed_step)
        self.file = (run.folder / "metrics.jsonl").open("a")

        layout, train = run.recipe.parallel, run.recipe.train
        say(
            f"{label}: {run.last_step:,} steps of {train.global_batch} x {run.mixture.seq_len:,} tokens, "
            f"{' + '.join(['ntp', *run.recipe.objectives])}{', right to left' * run.recipe.data.reverse}, "
            f"{train.precision}, dp {layout.replicas} x tp {layout.tp} x pp {layout.pp} on {layout.device}"
            + (f"; resuming after step {resumed_step}" if resumed_step else "")
        )
        self._say_usage("will use", run.last_step)
        self.progress = Progress(label, resumed_step + 1, run.last_step)

    def record(self, step: int, metrics: Mapping[str, float], with_usage: bool) -> None:
        line: dict[str, float | None] = {"step": step, "tokens": step * self.run.step_tokens}
        line |= {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN
        if with_usage:
            for name, usage in self.run.mixture.usage(self.order, step).items():
                line |= {f"data/{name}/{key}": value for key, value in vars(usage).items()}
        self.file.write(json.dumps(line) + "\n")
        self.file.flush()
        self.progress.update(step, metrics)
        if "skipped" in metrics:
            say(f"{self.label}: step {step} was skipped, since its gradient is not finite")

    def sync(self) -> None:
        """Before a checkpoint, so that a resumed run finds every line up to its step."""
        os.fsync(self.file.fileno())

    def close(self, step: int) -> None:
        self.file.close()
        self.progress.close()
        self._say_usage("used", step)

    def _say_usage(self, verb: str, steps: int) -> None:
        for name, usage in self.run.mixture.usage(self.order, steps).items():
            source = f" of {name}" if len(self.run.mixture.sources) > 1 else ""
            say(f"{self.label} {verb} {usage.unique_tokens:,} unique tokens{source}, in {usage.epochs:.4g} epochs")


def _drop_steps_after(path: Path, step: int) -> None:
    """Those steps will be taken again. A kill may also have left half a line."""
    if path.exists():
        with path.open("r+b") as file:
            kept = 0
            for line in file if step else ():
                kept += len(line) * line.endswith(b"\n")
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
            file.truncate(kept)
