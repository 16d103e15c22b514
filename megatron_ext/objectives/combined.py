"""Combines NTP and a recipe's objectives into one loss, under the one averaging rule."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from data_pipeline.errors import InputError

from ..model.batch import Batch
from ..model.initialize import seed_for
from ..model.streams import Encoder
from ..parallel.layers import Sharded
from .accumulator import Key, LossAccumulator
from .base import Context, CrossEntropy, Divergence, Loss, Objective, Predictor, States, Term, Tokens
from .chosen import ObjectiveSpecs, declared_streams, predictor_of, with_ntp
from .ntp import NextToken
from .requests import Resolver


class Objectives(nn.Module):
    def __init__(self, chosen: ObjectiveSpecs, context: Context, first_steps: Mapping[str, int] | None = None) -> None:
        """`first_steps` gives the step after which an objective began, for its warm-up, where that is not 0."""
        super().__init__()
        self._first_steps = first_steps or {}
        self.speed, self.predictor = context.speed, predictor_of(chosen)
        self.streams = declared_streams(chosen, context.model)
        for name, (kind, config) in with_ntp(chosen).items():
            # A plain torch layer in an objective then starts the same on every rank, whatever else is switched on.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed_for(context.seed, name))
                self.add_module(name, objective := kind(config, context))
            if clashes := objective._modules.keys() & config.streams(context.model).keys():
                raise ValueError(f"objective {name} has a module and a stream called {min(clashes)}; rename one")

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
        resolver = Resolver(head, batch, self.speed, accumulator.diagnose)
        total = states.final.new_zeros((), dtype=torch.float32)
        for name, objective in self.members().items():
            backbone_weight = objective.config.backbone_weight_at(batch.step - self._first_steps.get(name, 0))
            seen = self._seen_by(name, states, backbone_weight)
            if name == NextToken.name and self.predictor:
                seen = replace(seen, final=self._predicted(states, batch, accumulator))
            counts, losses = objective.counts(batch), objective(seen, batch)
            _check_terms(name, counts, losses, batch)
            for term, loss in losses.items():
                key, counted = (name, term), counts[term] > 0
                if isinstance(loss, Tensor):
                    term_sum = torch.where(counted, loss.float(), 0).sum()
                    total = total + scales[key] * term_sum
                else:
                    if self.predictor and (isinstance(loss, Divergence) or getattr(loss, "distil", False)):
                        raise InputError(f"objectives.{name}: it learns from NTP's distributions, so it needs NTP on")
                    if isinstance(loss, CrossEntropy):
                        accumulator.add_unlabelled(key, (counted & ~batch.labelled(loss.distance)).sum())
                    by_position, agrees = resolver.resolve(loss, counted * scales[key], backbone_weight)
                    term_sum = torch.where(counted, by_position, 0).sum()
                    if agrees is not None:
                        accumulator.add_agreement(key, (agrees * counts[term]).sum())
                accumulator.add(key, term_sum.detach())
        accumulator.add_states(states.final, batch.labelled())
        return total + resolver.total()

    def _seen_by(self, owner: str, states: States, factor: float) -> States:
        """Return the states with this objective's streams, through which the backbone gets `factor` x the gradient."""
        extras = {}
        for name, values in states.extras.items():
            if name not in self.streams or name.startswith(f"{owner}."):
                # An encoder is the objective's own. Its gradient is scaled where it leaves for the embedding.
                own = isinstance(self.streams.get(name), Encoder)
                extras[name.rpartition(".")[2]] = values if own else scale_gradient(values, factor)
        return States(
            scale_gradient(states.trunk, factor), scale_gradient(states.final, factor), states.geometry, extras
        )

    @torch.no_grad()
    def _predicted(self, states: States, batch: Batch, accumulator: LossAccumulator) -> Tensor:
        """Return the states [B, T, D] from which the predictor decodes, so that NTP's figure is its loss."""
        assert self.predictor
        last = batch.remaining() + torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        own = {
            name.partition(".")[2]: states.extras[name]
            for name in self.streams
            if name.startswith(f"{self.predictor}.")
        }
        ends = {name: values.take_along_dim(last[..., None], 1) for name, values in own.items()}
        accumulator.first_end = {name: values[0, 0] for name, values in ends.items()}
        return cast(Predictor, self.members()[self.predictor]).predict(states.final, accumulator.lone_eos or ends)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def scale_gradient(values: Tensor, factor: float) -> Tensor:
    """Return the same values, through which `factor` times the gradient flows back."""
    return _ScaleGradient.apply(values, factor) if values.requires_grad and factor != 1 else values


def _check_terms(name: str, counts: dict[Term, Tensor], losses: dict[Term, Loss], batch: Batch) -> None:
    """Check the terms and their shapes, since broadcasting would let a wrong shape through as a wrong loss."""
    if counts.keys() != losses.keys():
        raise ValueError(f"objective {name} counts the terms {list(counts)} but returns {list(losses)}")
    for term, loss in losses.items():
        shapes = (counts[term].shape, loss.shape if isinstance(loss, Tensor) else loss.states.shape[:-1])
        wanted = (loss if isinstance(loss, Tokens) else batch).tokens.shape
        if any(shape != wanted for shape in shapes):
            raise ValueError(
                f"objective {name} must give a count and a loss for each position, {tuple(wanted)}, "
                f"but for {term} they are {tuple(shapes[0])} and {tuple(shapes[1])}"
            )
