"""Combines NTP and a recipe's objectives into one loss, under the one averaging rule."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.vocabulary import Softmax, VocabularyPass
from ..model.batch import Batch, ahead
from ..model.initialize import seed_for
from ..parallel.layers import Sharded
from .accumulator import Key, LossAccumulator
from .base import BagOfWords, Context, CrossEntropy, Loss, Objective, ObjectiveConfig, Request, States, Term, ZLoss
from .ntp import NextToken

ObjectiveSpecs = Mapping[str, tuple[type[Objective], ObjectiveConfig]]


def with_ntp(chosen: ObjectiveSpecs) -> ObjectiveSpecs:
    """Add NTP to the objectives. It comes first, since the others compare themselves with its distributions."""
    return {NextToken.name: (NextToken, NextToken.Config()), **dict(sorted(chosen.items()))}


class Objectives(nn.Module):
    def __init__(self, chosen: ObjectiveSpecs, context: Context) -> None:
        super().__init__()
        self._speed = context.speed
        for name, (kind, config) in with_ntp(chosen).items():
            # A plain torch layer in an objective then starts the same on every rank, whatever else is switched on.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed_for(context.seed, name))
                self.add_module(name, objective := kind(config, context))
            if any(isinstance(part, Sharded) and part.weight._version for part in objective.modules()):
                raise ValueError(
                    f"objective {name} fills a sharded layer, whose weights are drawn later; give it `std`"
                )

    def members(self) -> dict[str, Objective]:
        return cast(dict[str, Objective], dict(self.named_children()))

    def counts(self, batch: Batch) -> dict[Key, Tensor]:
        """Return each term's count in these rows."""
        members = self.members().items()
        return {(name, term): counts.sum() for name, each in members for term, counts in each.counts(batch).items()}

    def weights(self, keys: Iterable[Key], step: int) -> dict[Key, float]:
        """Return each term's factor in the loss."""
        keys, members = list(keys), self.members()
        depths = Counter((name, term.name) for name, term in keys)
        return {
            (name, term): members[name].config.weight_at(step)
            * members[name].term_weight(term.name)
            / depths[name, term.name]
            for name, term in keys
        }

    def forward(
        self, states: States, batch: Batch, head: Sharded, scales: Mapping[Key, float], accumulator: LossAccumulator
    ) -> Tensor:
        """Return the sum over terms of scale x the term's sum in this micro-batch, and record each in `accumulator`."""
        triton = self._speed.losses == "triton"
        vocabulary = VocabularyPass(head, self._speed.chunk_tokens, accumulator.diagnose, triton)
        resolver = _Resolver(vocabulary, batch)
        total = states.final.new_zeros((), dtype=torch.float32)
        for name, objective in self.members().items():
            backbone_weight = objective.config.backbone_weight_at(batch.step)
            counts, losses = objective.counts(batch), objective(_scale_gradients(states, backbone_weight), batch)
            _check_terms(name, counts, losses, batch)
            for term, loss in losses.items():
                key, counted = (name, term), counts[term] > 0
                if isinstance(loss, Tensor):
                    term_sum = torch.where(counted, loss.float(), 0).sum()
                    total = total + scales[key] * term_sum
                else:
                    if isinstance(loss, CrossEntropy):
                        accumulator.add_unlabelled(key, (counted & ~batch.labelled(loss.distance)).sum())
                    by_position, agrees = resolver.resolve(loss, counted * scales[key], backbone_weight)
                    term_sum = torch.where(counted, by_position, 0).sum()
                    if agrees is not None:
                        accumulator.add_agreement(key, (agrees * counts[term]).sum())
                accumulator.add(key, term_sum.detach())
        accumulator.add_states(states.final, batch.labelled())
        return total + vocabulary.total()


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def _scale_gradients(states: States, factor: float) -> States:
    """Return the same values, through which the backbone gets `factor` times the gradient."""

    def scaled(values: Tensor) -> Tensor:
        return _ScaleGradient.apply(values, factor) if values.requires_grad and factor != 1 else values

    extras = {name: scaled(values) for name, values in states.extras.items()}
    return States(scaled(states.trunk), scaled(states.final), states.geometry, extras)


class _Resolver:
    """Turns the requests of one micro-batch into losses, NTP's first."""

    def __init__(self, vocabulary: VocabularyPass, batch: Batch) -> None:
        self.vocabulary, self.batch = vocabulary, batch
        self.own: Softmax | None = None

    def resolve(self, request: Request, scale: Tensor, head_weight: float) -> tuple[Tensor, Tensor | None]:
        """Return the loss at each position [B, T] and, when diagnosing, whether the top token is the model's own."""
        shape, tokens = scale.shape, self.batch.tokens
        states, scale = request.states.flatten(0, 1), scale.flatten().to(self.vocabulary.accum_dtype)
        if isinstance(request, ZLoss):
            assert self.own is not None
            return self.own.lse.square().view(shape), None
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
            losses, softmax = self.vocabulary.cross_entropy(
                states, labels, scale, self.own is None, head_weight, request.z_loss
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


def _check_terms(name: str, counts: dict[Term, Tensor], losses: dict[Term, Loss], batch: Batch) -> None:
    """Check the terms and their shapes, since broadcasting would let a wrong shape through as a wrong loss."""
    if counts.keys() != losses.keys():
        raise ValueError(f"objective {name} counts the terms {list(counts)} but returns {list(losses)}")
    for term, loss in losses.items():
        shapes = (counts[term].shape, loss.shape if isinstance(loss, Tensor) else loss.states.shape[:-1])
        if any(shape != batch.tokens.shape for shape in shapes):
            raise ValueError(
                f"objective {name} must give a count and a loss for each position, {tuple(batch.tokens.shape)}, "
                f"but for {term} they are {tuple(shapes[0])} and {tuple(shapes[1])}"
            )
