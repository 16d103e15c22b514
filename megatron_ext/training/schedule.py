"""The learning rate as a pure function of the step, so that a resume has no scheduler state to lose."""

import math

from ..config.recipe import Optimizer


def learning_rate(config: Optimizer, step: int, last_step: int) -> float:
    """For steps 1 to `last_step`."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - config.warmup_steps) / (last_step - config.warmup_steps))) / 2
    else:
        decay_steps = min(
            config.decay_steps or round(config.decay_fraction * last_step), last_step - config.warmup_steps
        )
        height = min(1, (last_step - step) / decay_steps) if decay_steps else 1
    return config.lr * (config.final_ratio + (1 - config.final_ratio) * height)
