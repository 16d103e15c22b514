"""What the vocabulary pass does to a chunk of logits between its matmuls, in plain PyTorch.

`fused_rowwise` has the same two functions. Both may overwrite `logits` [n, V], which are at least fp32, and leave
their result in `out`, which is the same tensor unless it has the model's lower precision.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

CACHED_ELEMENTS = 1 << 19  # for each thread
LOG2_E = math.log2(math.e)  # on a CPU, exp2 takes half the time of exp
SAFE = 80  # exp is finite up to here


def exponentiate(logits: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Write exp(logits - peaks) to `out`, and return each row's peak and the sum of its exponentials."""
    peaks, sums = logits.new_empty(2, len(logits))
    for rows in _blocks(logits):
        block = logits[rows]
        torch.amax(block, -1, out=peaks[rows])
        torch.sum(block.sub_(peaks[rows, None]).mul_(LOG2_E).exp2_(), -1, out=sums[rows])
        if out is not logits:
            out[rows] = block
    return peaks, sums


def logistic(logits: Tensor, out: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    """Write weights sigmoid(z) to `out`, and return each row's sum of weights softplus(z), for z = logits + bias."""
    losses, spare = logits.new_empty(len(logits)), torch.empty_like(logits[next(_blocks(logits))])
    for rows in _blocks(logits):
        z = logits[rows].add_(bias)
        if z.is_cpu and z.amax() < SAFE:  # one exponential serves both
            odds, other = z.mul_(LOG2_E).exp2_(), spare[: len(z)]
            softplus = torch.log1p(odds, out=other)
            torch.mv(softplus, weights, out=losses[rows])
            probs = odds.div_(torch.add(odds, 1, out=other))
        else:
            torch.mv(F.softplus(z), weights, out=losses[rows])
            probs = z.sigmoid_()
        torch.mul(probs, weights, out=out[rows])
    return losses


def _blocks(logits: Tensor) -> Iterator[slice]:
    """Yield slices of rows. On a CPU they are small, so that only the first operation on them misses the cache."""
    count, width = logits.shape
    size = max(1, CACHED_ELEMENTS // width) * torch.get_num_threads() if logits.is_cpu else count
    return (slice(start, start + size) for start in range(0, count, size))
