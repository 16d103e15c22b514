"""Rank 0's record of a run: its recipe, `metrics.jsonl`, and what it prints."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from data_pipeline.atomic import write_file

from ..checkpoint.export import FREQUENT
from ..config.loading import to_yaml
from ..model.config import Speed
from ..parallel.stages import Split
from .progress import Progress, say, warn
from .run import Run
from .tracking import Tracker

FEW_BLOCKS = 32
FREQUENT_TOKENS = 32_768


class Journal:
    def __init__(self, run: Run, label: str, resumed_step: int) -> None:
        self.run, self.label, self.order = run, label, run.order()
        run.folder.mkdir(parents=True, exist_ok=True)
        write_file(run.folder / "recipe.yaml", to_yaml(run.recipe).encode())
        (run.folder / "tokenizer").mkdir(exist_ok=True)
        for name, content in run.mixture.sources[0].dataset.tokenizer().files().items():
            write_file(run.folder / "tokenizer" / name, content)
        write_file(
            run.folder / "tokenizer" / FREQUENT, json.dumps(run.mixture.commonest_tokens(FREQUENT_TOKENS)).encode()
        )
        metrics = run.folder / "metrics.jsonl"
        if not resumed_step and metrics.exists() and metrics.stat().st_size:
            say(f"{label}: the last attempt ended before its first checkpoint, so this one starts from step 1")
        drop_steps_after(metrics, resumed_step)
        self.file = metrics.open("a")
        self.tracker = Tracker(run.recipe, metrics) if run.recipe.wandb.project else None
        self.step = resumed_step

        layout, train = run.recipe.parallel, run.recipe.train
        say(
            f"{label}: {run.last_step:,} steps of {train.global_batch} x {run.mixture.seq_len:,} tokens, "
            f"{' + '.join(['ntp', *run.recipe.objectives])}{', right to left' * run.recipe.data.reverse}, "
            f"{train.precision}, dp {layout.replicas} x tp {layout.tp} x pp {layout.pp} on {layout.device}"
            + f", ZeRO-{layout.zero}" * (layout.replicas > 1)
            + (f"; resuming after step {resumed_step}" if resumed_step else "")
        )
        self._say_usage("will use", run.last_step)
        for source in run.mixture.sources:
            if source.train.block > 1 and (blocks := -(-len(source.train) // source.train.block)) < FEW_BLOCKS:
                warn(f"the subset of {source.dataset.location} is just {blocks} stretches of it, so a poor sample")
        self.progress: Progress | None = None

    def begin(self, speed: Speed, split: Split) -> None:
        """Once the model is built: say what was chosen for it."""
        stages = f"; layers by stage {[len(layers) for layers in split.student]}" if len(split.student) > 1 else ""
        say(
            f"{self.label}: attention by {speed.attention}, losses by {speed.losses}, AdamW by {speed.optimizer}"
            + stages
        )
        self.progress = Progress(self.label, self.step + 1, self.run.last_step)

    def record(self, step: int, metrics: Mapping[str, float], with_usage: bool) -> None:
        line: dict[str, float | None] = {"step": step, "tokens": step * self.run.step_tokens}
        line |= {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN
        if with_usage:
            for name, usage in self.run.mixture.usage(self.order, step).items():
                line |= {f"data/{name}/{key}": value for key, value in vars(usage).items()}
        self.file.write(json.dumps(line) + "\n")
        self.file.flush()
        self.step = step
        if self.tracker:
            self.tracker.log(line)
        if self.progress:
            self.progress.update(step, metrics)
        if "skipped" in metrics:
            cause = "is not finite" if line["grad_norm"] is None else f"spiked, to {line['grad_norm']:.3g}"
            say(f"{self.label}: step {step} was skipped, since its gradient's norm {cause}")

    def sync(self) -> None:
        """Before a checkpoint, so that a resumed run finds every line up to its step."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        if self.progress:
            self.progress.close()
        self.file.close()
        self._say_usage("used", self.step)
        if self.tracker:
            self.tracker.close()

    def _say_usage(self, verb: str, steps: int) -> None:
        for name, usage in self.run.mixture.usage(self.order, steps).items():
            source = f" of {name}" if len(self.run.mixture.sources) > 1 else ""
            say(f"{self.label} {verb} {usage.unique_tokens:,} unique tokens{source}, in {usage.epochs:.4g} epochs")


def drop_steps_after(path: Path, step: int) -> None:
    """Those steps will be taken again. A kill may also have left half a line."""
    if path.exists():
        with path.open("r+b") as file:
            kept = 0
            for line in file if step else ():
                kept += len(line) * line.endswith(b"\n")
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
            file.truncate(kept)
