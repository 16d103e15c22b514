"""Runs the training loop on every rank. All its side effects are callbacks."""

from collections.abc import Sequence

from ..config.recipe import Recipe
from .trainer import Metrics, Trainer


class Callback:
    """A hook does nothing until it is overridden. Those that take a trainer run on each rank that has the callback."""

    def before_job(self, recipe: Recipe) -> None:
        """Run once, in the process that holds the run's lock, before any rank trains."""

    def on_start(self, trainer: Trainer) -> None:
        """Run when a phase's model is built."""

    def before_step(self, trainer: Trainer) -> None: ...

    def after_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """Add to the step's metrics."""

    def after_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        """Add to the metrics of a step that was validated."""

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        """Report the step's finished metrics."""

    def end_step(self, trainer: Trainer) -> None:
        """Set `trainer.stop_reason`, or save."""

    def on_end(self, trainer: Trainer) -> None:
        """Run after a phase's last step, or when it was asked to stop."""

    def close(self) -> None:
        """Run when a phase ends, even by an error."""

    def after_job(self, recipe: Recipe) -> None:
        """Run once, in the process that holds the run's lock, after the export."""


def train(trainer: Trainer, callbacks: Sequence[Callback]) -> None:
    """Train to the last step, or until a callback gives a reason to stop."""
    for callback in callbacks:
        callback.on_start(trainer)
    trainer.compile_validation()
    while trainer.step < trainer.run.last_step and not trainer.stop_reason:
        for callback in callbacks:
            callback.before_step(trainer)
        metrics = trainer.train_step()
        for callback in callbacks:
            callback.after_step(trainer, metrics)
        if trainer.is_due(trainer.run.recipe.validation.every):
            metrics |= trainer.validate()
            for callback in callbacks:
                callback.after_validation(trainer, metrics)
        for callback in callbacks:
            callback.log(trainer, metrics)
        trainer.skipper.check()
        for callback in callbacks:
            callback.end_step(trainer)
    for callback in callbacks:
        callback.on_end(trainer)
    trainer.close()
