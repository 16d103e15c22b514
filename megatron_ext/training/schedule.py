"""Gives each step its learning rate."""

import math

from ..config.recipe import EarlierLengths, Optimizer


def learning_rate(config: Optimizer, step: int, last_step: int) -> float:
    """Return the learning rate at `step`, from 1 to `last_step`. It is pure, so a resume has no state to lose."""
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


def length_at(step: int, earlier: EarlierLengths, last_step: int) -> int:
    """Return the length of the schedule that `step` follows, in a run that may have had other lengths before."""
    return next((length for through, length in earlier if step <= through), last_step)
