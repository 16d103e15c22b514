"""Turns the objectives' requests into losses, through the chunked vocabulary pass."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.model import PerformanceConfig
from ..kernels.vocabulary import Softmax, VocabularyPass
from ..model.batch import Batch, ahead
from ..parallel.layers import Sharded
from .base import BagOfWords, CrossEntropy, Request, SoftTargets, Tokens, ZLoss


class Resolver:
    """Resolves the requests of one micro-batch, NTP's first."""

    def __init__(self, head: Sharded, batch: Batch, speed: PerformanceConfig, diagnose: bool) -> None:
        self._new_pass = partial(VocabularyPass, chunk=speed.chunk_tokens, triton=speed.losses == "triton")
        self.vocabulary, self.batch = self._new_pass(head, find_top=diagnose), batch
        self.own: Softmax | None = None
        self._other_heads: list[Tensor] = []  # their totals

    def resolve(self, request: Request, scale: Tensor, head_weight: float) -> tuple[Tensor, Tensor | None]:
        """Return the loss at each position [B, T] and, when diagnosing, whether the top token is the model's own."""
        shape, tokens = scale.shape, self.batch.tokens
        states, scale = request.states.flatten(0, 1), scale.flatten().to(self.vocabulary.accum_dtype)
        if isinstance(request, ZLoss):
            assert self.own is not None
            return self.own.lse.square().view(shape), None
        if isinstance(request, Tokens):
            labels = request.tokens.flatten()
            return self.vocabulary.cross_entropy(states, labels, scale, head_weight=head_weight)[0].view(shape), None
        if isinstance(request, SoftTargets):
            its_pass = self._new_pass(request.head)
            losses = its_pass.soft_targets(states, request.tokens.flatten(0, 1), request.probs.flatten(0, 1), scale)
            self._other_heads.append(its_pass.total())
            return losses.view(shape), None
        if isinstance(request, BagOfWords):
            following = F.pad(tokens.flatten(), (0, request.distance + request.max_size))[request.distance :]
            sizes = request.sizes.flatten()
            windows = following.unfold(0, request.max_size, 1)[: len(sizes)]
            bias, weights = request.bias, request.weights
            losses = self.vocabulary.bag_of_words(states, bias, weights, windows, sizes, scale, head_weight)
            return losses.view(shape), None

        there = ahead(torch.arange(tokens.numel(), device=tokens.device).view(shape), request.distance).flatten()
        if isinstance(request, CrossEntropy):
            labels = self.batch.labels.flatten()[there]
            target = self.own[there] if self.own and request.distil else None
            losses, softmax = self.vocabulary.cross_entropy(
                states, labels, scale, self.own is None, head_weight, request.z_loss, target
            )
        else:
            assert self.own is not None
            losses, softmax = self.vocabulary.divergence(states, self.own[there], scale)
        agrees = None
        if self.own is None:
            self.own = softmax
        elif softmax.top is not None and self.own.top is not None:
            agrees = (softmax.top == self.own.top[there]).view(shape)
        return losses.view(shape), agrees

    def total(self) -> Tensor:
        """Return the scaled sum of all the losses, ready for `backward`."""
        return sum(self._other_heads, self.vocabulary.total())
