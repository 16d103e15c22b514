"""Initial weights that depend on the seed and the parameter's name, and on nothing else."""

import hashlib

import numpy as np
import torch
from torch import nn

from ..parallel.layers import Sharded

BAND = 64  # rows or columns drawn from one generator


def seed_for(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8])


@torch.no_grad()
def initialize(root: nn.Module, seed: int, std: float, prefix: str = "") -> None:
    """Draw each sharded matrix from N(0, std), in bands, so that a rank draws only the bands that it holds."""
    for name, module in root.named_modules(prefix=prefix):
        if not isinstance(module, Sharded):
            continue
        lines, span = module.weight.movedim(module.axis, 0), module.span
        for band in range(span.start // BAND, -(-span.stop // BAND)):
            # Not torch's CPU generator: it keeps 32 bits of its seed, and a large model's bands would collide.
            generator = np.random.default_rng(seed_for(seed, name, band))
            drawn = torch.from_numpy(generator.standard_normal((BAND, lines.shape[1]), dtype=np.float32))
            drawn *= std if module.std is None else module.std
            start, stop = max(span.start, band * BAND), min(span.stop, (band + 1) * BAND)
            lines[start - span.start : stop - span.start] = drawn[start - band * BAND : stop - band * BAND]
