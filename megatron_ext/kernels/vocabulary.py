"""Losses over the vocabulary, a chunk of tokens at a time, with their gradients made in the same pass.

For a state v, lse(v) = logsumexp(W v) has the gradient mu(v) = softmax(W v) W, and

    CE(h, y)   = lse(h) - h . W[y]
    KL(h || g) = lse(g) - lse(h) - (g - h) . mu(h)
    z-loss(h)  = lse(h)^2, whose gradient is 2 lse(h) mu(h)

so no loss needs more than one chunk of logits. Matmuls take their inputs in the model's precision and give fp32:
the KL is a small difference of large numbers, which logits rounded to bf16 would drown.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..parallel.layers import Sharded
from . import fused_rowwise, rowwise

CPU_CHUNK, GPU_CHUNK = 256, 2048  # tokens
ALIGNMENT = 64  # of the chunk's rows: with an odd vocabulary, cuBLAS would fall back to its slow kernels


@dataclass(frozen=True)
class Softmax:
    """What is kept of N distributions over the vocabulary."""

    states: Tensor  # [N, D]
    lse: Tensor  # [N]
    mean: Tensor | None  # [N, D], mu
    top: Tensor | None  # [N], the likeliest token

    def __getitem__(self, rows: Tensor) -> "Softmax":
        mean, top = (None if values is None else values[rows] for values in (self.mean, self.top))
        return Softmax(self.states[rows], self.lse[rows], mean, top)


class VocabularyPass:
    """All vocabulary losses of one micro-batch. They share one chunk buffer and one gradient of the head.

    Each method takes `scale` [N], every token's factor in the total loss, and returns the tokens' unscaled losses.
    `head_weight` multiplies the gradient of the head alone. `total` then gives the scaled sum, ready for `backward`.
    """

    def __init__(self, head: Sharded, chunk: int | None = None, find_top: bool = False, triton: bool = False) -> None:
        self.head, self.group, self.find_top = head, head.group, find_top
        self.training = torch.is_grad_enabled()
        self.chunk = chunk or (CPU_CHUNK if head.weight.is_cpu else GPU_CHUNK)
        self.rowwise = fused_rowwise if triton else rowwise
        self.accum_dtype = torch.promote_types(head.weight.dtype, torch.float32)
        self.weight = self._operand(head.weight.detach())
        self._buffers: tuple[Tensor, Tensor] | None = None
        self._weight_gradient: Tensor | None = None
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._total = self.weight.new_zeros((), dtype=self.accum_dtype)

    @torch.no_grad()
    def cross_entropy(
        self,
        states: Tensor,
        labels: Tensor,
        scale: Tensor,
        mean: bool = False,
        head_weight: float = 1,
        z_loss: float = 0,
        target: Softmax | None = None,
    ) -> tuple[Tensor, Softmax]:
        """Score states [N, D] on labels [N]. A negative label needs scale 0. `mean` asks for mu even in evaluation.

        With a `target`, the states get the gradient of the KL from it instead.
        """
        mean = mean or self.training
        softmax, label_logits, gradient = self._softmax(states, labels, scale * head_weight, mean, z_loss)
        losses = softmax.lse - label_logits
        if target is not None and softmax.mean is not None and target.mean is not None:
            gradient = softmax.mean - target.mean
        self._record(losses + z_loss * softmax.lse.square(), scale, states, gradient)
        return losses, softmax

    @torch.no_grad()
    def divergence(self, states: Tensor, target: Softmax, scale: Tensor) -> tuple[Tensor, Softmax]:
        """Return KL(target || softmax(W states)). Neither the target nor W gets a gradient."""
        assert target.mean is not None
        softmax, _, _ = self._softmax(states, None, scale, self.training)
        shift = softmax.states.to(self.accum_dtype) - target.states.to(self.accum_dtype)
        losses = softmax.lse - target.lse - (shift * target.mean).sum(-1)
        self._record(losses, scale, states, None if softmax.mean is None else softmax.mean - target.mean)
        return losses, softmax

    @torch.no_grad()
    def soft_targets(self, states: Tensor, tokens: Tensor, probs: Tensor, scale: Tensor) -> Tensor:
        """Score states [N, D] on distributions with `probs` [N, K] on `tokens` [N, K]."""
        span = self.head.span
        ours = (tokens >= span.start) & (tokens < span.stop)
        columns, probs = (tokens - span.start) * ours, probs.to(self.accum_dtype) * ours
        lse, expected = states.new_empty((2, len(states)), dtype=self.accum_dtype)
        gradient = torch.empty_like(states, dtype=self.accum_dtype) if self.training else None
        for rows, logits, grad_logits in self._logits(states):
            expected[rows] = (logits.gather(1, columns[rows]) * probs[rows]).sum(-1)
            lse[rows], factors, _, _ = self._exponentiate(logits, grad_logits)
            if gradient is not None:
                grad_logits.mul_(factors[:, None]).scatter_add_(1, columns[rows], -probs[rows].to(grad_logits.dtype))
                grad_logits = self._operand(grad_logits)
                gradient[rows] = self._matmul(grad_logits, self.weight)
                self._add_to_head(grad_logits, states[rows] * scale[rows, None])
        losses = lse - self.group.reduce_(expected)
        self._record(losses, scale, states, None if gradient is None else self.group.reduce_(gradient))
        return losses

    @torch.no_grad()
    def bag_of_words(
        self,
        states: Tensor,
        bias: Tensor,
        weights: Tensor,
        windows: Tensor,
        sizes: Tensor,
        scale: Tensor,
        head_weight: float = 1,
    ) -> Tensor:
        """Return the weighted BCE of z = W states + bias against the set of each row's first `sizes` `windows`.

        `bias` and `weights` are [V]. `windows` [N, width] is only read a chunk at a time, so it can be a strided view.
        """
        span = self.head.span
        our_bias, our_weights = (values[span.start : span.stop].to(self.accum_dtype) for values in (bias, weights))
        losses = states.new_empty(len(states), dtype=self.accum_dtype)
        gradient = torch.empty_like(states, dtype=self.accum_dtype) if self.training else None
        bias_gradient = torch.zeros_like(bias, dtype=self.accum_dtype)
        for rows, logits, grad_logits in self._logits(states):
            assert self._buffers is not None
            flat_logits, flat_grad_logits = self._buffers
            # softplus(z) - z = softplus(-z). Assigning, unlike adding, counts a repeated token once.
            bag = self._bag_indexes(windows[rows], sizes[rows])
            flat_logits[bag] = flat_logits[bag].neg_().sub_(bias[windows[rows]], alpha=2)
            losses[rows] = self.rowwise.logistic(logits, grad_logits, our_bias, our_weights)
            if gradient is not None:
                flat_grad_logits[bag] = flat_grad_logits[bag].neg_()
                grad_logits = self._operand(grad_logits)
                bias_gradient[span.start : span.stop] += self._matmul(self._operand(scale[None, rows]), grad_logits)[0]
                gradient[rows] = self._matmul(grad_logits, self.weight)
                self._add_to_head(grad_logits, states[rows] * (scale[rows, None] * head_weight))
        self.group.reduce_(losses)
        self._record(losses, scale, states, None if gradient is None else self.group.reduce_(gradient))
        if self.training:
            self._gradients.append((bias, self.group.reduce_(bias_gradient)))
        return losses

    def total(self) -> Tensor:
        """Return the scaled sum of all the losses so far. This ends the pass."""
        if self._weight_gradient is not None:
            self._gradients.append((self.head.weight, self._weight_gradient))
        inputs, gradients = zip(*self._gradients, strict=True) if self._gradients else ((), ())
        self._buffers, self._weight_gradient, self._gradients = None, None, []
        return _WithGradients.apply(self._total, list(gradients), *inputs)

    def _softmax(
        self, states: Tensor, labels: Tensor | None, scale: Tensor, with_mean: bool, z_loss: float = 0
    ) -> tuple[Softmax, Tensor, Tensor | None]:
        """Return the softmax, the labels' logits and CE's gradient in the states. Only labels give W a gradient."""
        span, count = self.head.span, len(states)
        lse, label_logits, label_probabilities = states.new_zeros((3, count), dtype=self.accum_dtype)
        top = states.new_empty(count, dtype=torch.long) if self.find_top else None
        others = torch.empty_like(states, dtype=self.accum_dtype) if with_mean else None
        if labels is not None:
            ours = (labels >= span.start) & (labels < span.stop)
            columns = ((labels - span.start) * ours)[:, None]

        for rows, logits, exponentials in self._logits(states):
            if top is not None:
                top[rows] = logits.argmax(-1) + span.start
            if labels is not None:
                label_logits[rows] = logits.gather(1, columns[rows])[:, 0]
            lse[rows], factors, our_peaks, peaks = self._exponentiate(logits, exponentials)
            if top is not None:
                top[rows] = torch.where(our_peaks == peaks, top[rows], self.head.full_shape[0])
            if others is None:
                continue
            if labels is not None:
                # The label's own column is handled apart, in fp32: p - 1 is tiny when the model is sure.
                label_probabilities[rows] = (label_logits[rows] - our_peaks).exp_() * factors
                exponentials.scatter_(1, columns[rows], exponentials.gather(1, columns[rows]) * ~ours[rows, None])
            exponentials = self._operand(exponentials)
            torch.mul(self._matmul(exponentials, self.weight), factors[:, None], out=others[rows])
            if labels is not None:
                factors *= 1 + 2 * z_loss * lse[rows]
                self._add_to_head(exponentials, states[rows] * (scale[rows] * factors)[:, None])

        if labels is not None:
            self.group.reduce_(label_logits.mul_(ours))
        mean, gradient = others, None
        if others is not None and labels is not None:
            label_rows = self.weight[columns[:, 0]].to(self.accum_dtype) * ours[:, None]
            grad_logits = (label_probabilities - 1) * ours
            gradient = self.group.reduce_(others.addcmul_(grad_logits[:, None], label_rows))
            mean = self.group.reduce_(label_rows).add_(gradient)
            if z_loss:
                gradient.addcmul_(2 * z_loss * lse[:, None], mean)
                grad_logits += 2 * z_loss * lse * label_probabilities * ours
            if self._weight_gradient is not None:
                self._weight_gradient.index_add_(0, columns[:, 0], states * (grad_logits * scale)[:, None])
        elif others is not None:
            self.group.reduce_(others)
        if top is not None:
            self.group.reduce_(top, "min")
        return Softmax(states.detach(), lse, mean, top), label_logits, gradient

    def _exponentiate(self, logits: Tensor, out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a chunk's lse, the factors that turn `out` into probabilities, our peaks and those of all ranks."""
        # Each rank takes its own peak, so the chunk is worked on without waiting for the others.
        our_peaks, our_sums = self.rowwise.exponentiate(logits, out)
        peaks = self.group.reduce_(our_peaks.clone(), "max")
        factors = (our_peaks - peaks).exp_()
        sums = self.group.reduce_(our_sums * factors)
        return peaks + sums.log(), factors / sums, our_peaks, peaks

    def _logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each chunk's rows, their logits [chunk, our share of V], and an output buffer of that shape.

        The buffer has the model's precision. In fp32 the two are one tensor.
        """
        width, stride = len(self.weight), self._stride
        if self._buffers is None:
            self.chunk = min(self.chunk, len(states))
            logits = states.new_empty(self.chunk * stride + 1, dtype=self.accum_dtype)  # see _bag_indexes for the 1
            same = self.head.weight.dtype == self.accum_dtype
            self._buffers = logits, logits if same else torch.empty_like(logits, dtype=self.head.weight.dtype)
        for start in range(0, len(states), self.chunk):
            rows = slice(start, start + self.chunk)
            logits, out = (each[: len(states[rows]) * stride].view(-1, stride)[:, :width] for each in self._buffers)
            self._matmul(self._operand(states[rows]), self.weight.T, logits)
            yield rows, logits, logits if out.dtype == self.accum_dtype else out

    @property
    def _stride(self) -> int:
        return -(-len(self.weight) // ALIGNMENT) * ALIGNMENT

    def _bag_indexes(self, windows: Tensor, sizes: Tensor) -> Tensor:
        """Return the bags' indexes in the flat buffers. Tokens of other ranks, or in no bag, go to the spare cell."""
        span = self.head.span
        outside = torch.arange(windows.shape[1], device=windows.device) >= sizes[:, None]
        outside |= (windows < span.start) | (windows >= span.stop)
        row_starts = torch.arange(len(windows), device=windows.device)[:, None] * self._stride
        return (windows + (row_starts - span.start)).masked_fill_(outside, self.chunk * self._stride)

    def _operand(self, values: Tensor) -> Tensor:
        """Round to the model's precision. The CPU has no bf16 matmul with an fp32 result, so there we upcast again."""
        rounded = values.to(self.head.weight.dtype)
        return rounded.to(self.accum_dtype) if values.is_cpu else rounded

    def _matmul(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        if left.dtype == self.accum_dtype:
            return torch.mm(left, right, out=out)
        return torch.mm(left, right, out_dtype=self.accum_dtype, out=out)

    def _add_to_head(self, grad_logits: Tensor, scaled_states: Tensor) -> None:
        if not (self.training and self.head.weight.requires_grad):
            return
        scaled_states = self._operand(scaled_states)
        if self._weight_gradient is None:
            self._weight_gradient = self._matmul(grad_logits.T, scaled_states)
        elif grad_logits.dtype == self.accum_dtype:
            self._weight_gradient.addmm_(grad_logits.T, scaled_states)
        else:
            total = self._weight_gradient
            torch.addmm(total, grad_logits.T, scaled_states, out_dtype=self.accum_dtype, out=total)

    def _record(self, losses: Tensor, scale: Tensor, states: Tensor, gradient: Tensor | None) -> None:
        self._total += losses @ scale
        if self.training and gradient is not None:
            self._gradients.append((states, gradient.mul_(scale[:, None])))


class _WithGradients(torch.autograd.Function):
    """Joins a value to the graph, given its gradient in each input."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place to spare a copy of the head's gradient, so a second backward pass must fail, and does.
        gradients, context.gradients = context.gradients, None
        return None, None, *(gradient.mul_(upstream) for gradient in gradients)
