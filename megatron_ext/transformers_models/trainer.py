"""Lets `transformers.Trainer` tell a model with objectives what it tells no other model.

A term's count must be known over all of a step's micro-batches, and the heads must come back with a checkpoint.
`Trainer` has no hook that a model could use for either, so three of its methods are wrapped. For any other model, they
do what they did.
"""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError

from ..checkpoint.names import HEADS
from .model import WithObjectives


def adapt_trainer() -> None:
    from transformers import Trainer

    if not hasattr(Trainer.get_batch_samples, "after"):
        for name, after in AFTER.items():
            setattr(Trainer, name, _followed_by(getattr(Trainer, name), after))


def _followed_by(method: Callable[..., Any], after: Callable[..., None]) -> Callable[..., Any]:
    @wraps(method)
    def both(trainer: Any, *arguments: Any, **options: Any) -> Any:
        result = method(trainer, *arguments, **options)
        for model in (each for each in trainer.model.modules() if isinstance(each, WithObjectives)):
            after(trainer, model, result, *arguments, **options)
        return result

    both.after = after  # type: ignore[attr-defined]
    return both


def _begin_step(trainer: Any, model: WithObjectives, result: Any, *_: Any, **__: Any) -> None:
    if trainer.args.n_gpu > 1 or trainer.label_smoother or trainer.compute_loss_func:
        raise InputError("the objectives work neither with DataParallel, label smoothing nor a `compute_loss_func`")
    model.objective_steps.fill_(trainer.state.global_step)
    if result[0]:
        model.begin_step(result[0])


def _resume(trainer: Any, ours: WithObjectives, result: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    if not (file := Path(resume_from_checkpoint) / HEADS).exists():
        raise InputError(f"{resume_from_checkpoint} has no {HEADS}, so the objectives cannot resume from it")
    ours.objectives.load(file)


def _load_best(trainer: Any, model: WithObjectives, _: Any) -> None:
    _resume(trainer, model, None, trainer.state.best_model_checkpoint)


AFTER: dict[str, Callable[..., None]] = {
    "get_batch_samples": _begin_step,
    "_load_from_checkpoint": _resume,
    "_load_best_model": _load_best,
}
