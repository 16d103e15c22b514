"""The two functions of `rowwise` as one Triton kernel each. They are operators, so that a trace sees them too."""

import torch
from torch import Tensor


def exponentiate(logits: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    peaks, sums = logits.new_empty(len(logits)), logits.new_empty(len(logits))
    _exponentiate(logits, out, peaks, sums)
    return peaks, sums


def logistic(logits: Tensor, out: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    losses = logits.new_empty(len(logits))
    _logistic(logits, out, bias, weights, losses)
    return losses


@torch.library.custom_op("foresight::exponentiate", mutates_args=("out", "peaks", "sums"))
def _exponentiate(logits: Tensor, out: Tensor, peaks: Tensor, sums: Tensor) -> None:
    from .triton_rowwise import BLOCK, WARPS, exponentiate_kernel

    sizes = logits.shape[1], logits.stride(0), out.stride(0)
    exponentiate_kernel[(len(logits),)](logits, out, peaks, sums, *sizes, BLOCK, num_warps=WARPS)


@torch.library.custom_op("foresight::logistic", mutates_args=("out", "losses"))
def _logistic(logits: Tensor, out: Tensor, bias: Tensor, weights: Tensor, losses: Tensor) -> None:
    from .triton_rowwise import BLOCK, WARPS, logistic_kernel

    sizes = logits.shape[1], logits.stride(0), out.stride(0)
    logistic_kernel[(len(logits),)](logits, out, bias, weights, losses, *sizes, BLOCK, num_warps=WARPS)
