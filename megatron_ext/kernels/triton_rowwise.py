"""The two functions of `rowwise` as Triton kernels: one program for each row, with fp32 accumulation."""

# Triton reads a kernel's annotations itself, so pointers and sizes have none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

BLOCK = 4096
WARPS = 16


@triton.jit
def exponentiate_kernel(logits, out, peaks, sums, width, logits_stride, out_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)  # a chunk may have more than 2^31 elements
    logits += row * logits_stride
    out += row * out_stride
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        highest = tl.maximum(highest, tl.load(logits + columns, columns < width, float("-inf")))
    peak = tl.max(highest)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        exponentials = tl.exp(tl.load(logits + columns, columns < width, float("-inf")) - peak)
        total += exponentials
        tl.store(out + columns, exponentials, columns < width)
    tl.store(peaks + row, peak)
    tl.store(sums + row, tl.sum(total))


@triton.jit
def logistic_kernel(logits, out, bias, weights, losses, width, logits_stride, out_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    out += row * out_stride
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        z = tl.load(logits + columns, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
        weight = tl.load(weights + columns, inside, 0.0)
        small = tl.exp(-tl.abs(z))
        # log(1 + small), by its series where the sum would round `small` away: most of a vocabulary is there.
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        total += weight * (tl.maximum(z, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small)))
        tl.store(out + columns, weight * tl.where(z > 0, 1.0, small) / (1 + small), inside)
    tl.store(losses + row, tl.sum(total))
