"""Defines the callbacks that every run has: speed, metrics, console output and checkpoints."""

import json
import math
import time
from functools import partial

import torch.distributed as dist

from data_pipeline.atomic import sync, write_file

from ..checkpoint.export import FREQUENT
from ..checkpoint.saving import CheckpointSaver, prune
from ..config.recipe import ntp_weight
from ..monitoring.progress import Progress, say, warn
from ..monitoring.speed import SpeedMonitor
from ..monitoring.wandb import WandbLogger
from ..runs.history import MetricsLogger
from .loop import Callback
from .run import Run
from .trainer import Metrics, Trainer

FEW_BLOCKS = 32
FREQUENT_TOKENS = 32_768


class SpeedCallback(Callback):
    def on_start(self, trainer: Trainer) -> None:
        run, flops = trainer.run, trainer.spec.cost.total
        self.monitor = SpeedMonitor(
            trainer.stage, trainer.speed, trainer.mesh, run.step_tokens, flops, run.directory.profile
        )

    def before_step(self, trainer: Trainer) -> None:
        self.monitor.start(trainer.step + 1)

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        metrics |= self.monitor.stop(trainer.step, trainer.batches.waited)


class MetricsCallback(Callback):
    """Writes the run's recipe, tokenizer and metrics, and sends the metrics to wandb. It runs on rank 0."""

    def __init__(self, run: Run, resumed_step: int) -> None:
        directory, self.order = run.directory, run.order()
        directory.write_recipe(run.recipe)
        directory.tokenizer.mkdir(exist_ok=True)
        frequent = [token for token in run.mixture.commonest_tokens(FREQUENT_TOKENS) if token < run.model.vocab_size]
        for name, content in (run.tokenizer.files() | {FREQUENT: json.dumps(frequent).encode()}).items():
            write_file(directory.tokenizer / name, content)
        self.logger = MetricsLogger(directory.metrics, resumed_step)
        self.wandb = WandbLogger(run.recipe) if run.recipe.wandb.project else None

    def after_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        for name, usage in trainer.run.mixture.usage(self.order, trainer.step).items():
            metrics |= {f"data/{name}/{key}": value for key, value in vars(usage).items()}
        metrics |= {f"data/{source.name}/val_rows": len(source.val) for source in trainer.run.mixture.sources}

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        line = self.logger.log(metrics)
        if self.wandb:
            self.wandb.log(line)

    def close(self) -> None:
        self.logger.close()
        if self.wandb:
            self.wandb.close()


class ConsoleCallback(Callback):
    """Prints a summary of the phase and shows its progress. It runs on rank 0."""

    def __init__(self, run: Run, label: str, resumed_step: int) -> None:
        self.run, self.label, self.step = run, label, resumed_step
        self.progress: Progress | None = None
        if not resumed_step and run.directory.metrics.exists() and run.directory.metrics.stat().st_size:
            say(f"{label}: the last attempt ended before its first checkpoint, so this one starts from step 1")
        layout, train = run.recipe.parallel, run.recipe.train
        objectives = ["ntp"] * bool(ntp_weight(run.recipe.objectives)) + run.recipe.added_objectives
        say(
            f"{label}: {run.last_step:,} steps of {train.global_batch} x {run.mixture.seq_len:,} tokens, "
            f"{' + '.join(objectives)}{', right to left' * run.recipe.data.reverse}, "
            f"{train.precision}, dp {layout.replicas} x tp {layout.tp} x pp {layout.pp} on {layout.device}"
            + f", ZeRO-{layout.zero}" * (layout.replicas > 1)
            + f"; resuming after step {resumed_step}" * bool(resumed_step)
        )
        self._say_usage("will use", run.last_step)
        for source in run.mixture.sources:
            if source.train.block > 1 and (blocks := -(-len(source.train) // source.train.block)) < FEW_BLOCKS:
                warn(f"the subset of {source.dataset.location} is just {blocks} stretches of it, so a poor sample")
            if run.recipe.validation.rows and not source.val:
                warn(
                    f"the validation split of {source.dataset.location} is empty, so it gets no validation loss; "
                    "prepare it with a higher val_fraction, or split long files with a separator"
                )

    def on_start(self, trainer: Trainer) -> None:
        speed, split = trainer.speed, [len(layers) for layers in trainer.stage.split.student]
        chosen = f"attention by {speed.attention}, losses by {speed.losses}, AdamW by {speed.optimizer}"
        chosen += ", Muon for the matrices" * (self.run.recipe.optimizer.name == "muon")
        say(f"{self.label}: {chosen}" + f"; layers by stage {split}" * (len(split) > 1))
        if (fates := trainer.heads_imported) is not None and (imported := self.run.imported):
            dropped = [
                f"the head of {name} is dropped" for name in imported.source.objectives if name not in {*fates, "ntp"}
            ]
            parts = ["the optimizer starts afresh", *(f"{name} {fate}" for name, fate in fates.items()), *dropped]
            say(f"{self.label}: the backbone is that of {imported.source.folder}; {'; '.join(parts)}")
        self.progress = Progress(self.label, self.step + 1, self.run.last_step)

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        assert self.progress is not None
        self.step, norm = trainer.step, metrics["grad_norm"]
        self.progress.update(self.step, metrics)
        if "skipped" in metrics:
            cause = f"spiked, to {norm:.3g}" if math.isfinite(norm) else "is not finite"
            say(f"{self.label}: step {self.step} was skipped, since its gradient's norm {cause}")

    def close(self) -> None:
        if self.progress:
            self.progress.close()
        self._say_usage("used", self.step)

    def _say_usage(self, verb: str, steps: int) -> None:
        for name, usage in self.run.mixture.usage(self.run.order(), steps).items():
            source = f" of {name}" if len(self.run.mixture.sources) > 1 else ""
            say(f"{self.label} {verb} {usage.unique_tokens:,} unique tokens{source}, in {usage.epochs:.4g} epochs")


class CheckpointCallback(Callback):
    """Saves checkpoints in the background. It must come after any callback that stops the run."""

    def __init__(self, run: Run) -> None:
        self.run, self.every, rank = run.directory, run.recipe.checkpoint.every, dist.get_rank()
        prune_old = partial(prune, self.run, run.recipe.checkpoint, run.recipe.evaluation)
        extras = {} if rank else run.tokenizer_files()
        self.saver = CheckpointSaver(self.run, rank, dist.get_world_size(), extras, prune_old)
        self._held_up: float | None = None  # for how long the last save kept training waiting

    def before_step(self, trainer: Trainer) -> None:
        self.saver.check()

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._held_up is not None:
            metrics["speed/save_seconds"], self._held_up = round(self._held_up, 4), None

    def end_step(self, trainer: Trainer) -> None:
        if trainer.stop_reason or trainer.is_due(self.every):
            began = time.perf_counter()
            if dist.get_rank() == 0 and self.run.metrics.exists():
                sync(self.run.metrics)  # so that a resumed run finds every line up to its step
            self.saver.start(trainer.metadata(), trainer.shards())
            self._held_up = time.perf_counter() - began

    def on_end(self, trainer: Trainer) -> None:
        """Wait, on every rank, until the last checkpoint is published."""
        if not trainer.step:  # a run of no steps
            self.end_step(trainer)
        self.saver.wait()
        dist.barrier()
