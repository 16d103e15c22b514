"""Computes the learning rate as a pure function of the step, so that a resume has no scheduler state to lose."""

import math

from ..config.recipe import Optimizer


def learning_rate(config: Optimizer, step: int, last_step: int) -> float:
    """Return the learning rate at `step`, which counts from 1 to `last_step`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    after_warmup = last_step - config.warmup_steps
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - config.warmup_steps) / after_warmup)) / 2
    else:
        decay_steps = min(config.decay_steps or round(config.decay_fraction * last_step), after_warmup)
        height = min(1, (last_step - step) / decay_steps) if decay_steps else 1
    return config.lr * (config.final_ratio + (1 - config.final_ratio) * height)
