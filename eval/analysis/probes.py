"""Fits probes to a run's states, on its validation rows and on one device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.errors import InputError
from data_pipeline.load.loader import Loader
from data_pipeline.load.mixture import Mixture
from megatron_ext.checkpoint.pretrained import load_teacher
from megatron_ext.jobs.teacher import teacher_path, trained_teacher
from megatron_ext.launch.devices import chosen_devices
from megatron_ext.model.attention import AttentionContext
from megatron_ext.model.batch import Batch, ahead
from megatron_ext.objectives.base import States
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.training.run import open_mixture

from ..generation.loading import Network, Source
from ..models import Model
from ..scores import PROBES, Plot

FARTHEST = 20
CLASSES = 1024  # the commonest tokens; all the others are one class more
PROBE_STEPS, PROBE_BATCH = 200, 512
HELD_OUT = 4  # every fourth row tests the probes


@dataclass(frozen=True)
class Sample:
    batch: Batch
    final: Tensor  # [B, T, D]
    classes: Tensor  # [B, T], of the tokens
    testing: Tensor  # [B, 1]

    @property
    def class_count(self) -> int:
        return int(self.classes.max()) + 1

    @cached_property
    def gram(self) -> Tensor:
        states = self.final[self.batch.labelled()].double()
        return states.T @ states


def analyse_run(run: RunDirectory, model: Model, tokens: int) -> tuple[list[Plot], Tensor]:
    """Return the plots, the spectrum first, and the Gram matrix [D, D] of the final states."""
    assert model.checkpoint is not None
    device, source, recipe = torch.device(chosen_devices([])[0]), Source.of(model), run.recipe()
    network = replace(source, lone_eos=None).network(device, source.drafter(None, []), 0)  # probes need no decoder
    sample = _sample(open_mixture(recipe.data, tokens), network, tokens, device)
    plots = [_spectrum(sample), _token_probes(sample), *_recurrence(sample, network)]
    if pinned := model.checkpoint.record.run.teacher:
        checkpoint = trained_teacher(teacher_path(recipe) or run.teacher.path, pinned, "teacher.path")
        teacher = load_teacher(checkpoint, recipe.teacher.layer, device, torch.float32)
        parts = sample.batch.pack().split(max(1, 4096 // sample.batch.tokens.shape[1]))
        plots.append(_bag_probes(sample, torch.cat([teacher.states(Batch.unpack(rows)) for rows in parts])))
    return plots, sample.gram


@torch.no_grad()
def _sample(mixture: Mixture, network: Network, tokens: int, device: torch.device) -> Sample:
    picks = []
    for number, source in enumerate(mixture.sources):
        count = min(len(source.val), max(HELD_OUT, round(source.share * tokens / mixture.seq_len)))
        picks += [(number, index * len(source.val) // count) for index in range(count)]
    if len(picks) < HELD_OUT:
        raise InputError(f"the run has {len(picks)} rows of validation data, and probes need {HELD_OUT}")
    rows = torch.from_numpy(Loader(mixture, mixture.order(1, 0), range(0), 0).read("val", picks).ints).to(device)
    llama, batch, finals = network.llama, Batch.unpack(rows), []
    for part in map(Batch.unpack, rows.split(max(1, 4096 // mixture.seq_len))):
        context = AttentionContext.of(part.positions, llama.config)
        finals.append(llama.norm(llama(llama.embed_tokens(part.tokens), context)[1]))
    common = mixture.commonest_tokens(CLASSES)
    classes = torch.full([len(network.head)], len(common), device=device)
    classes[common] = torch.arange(len(common), device=device)
    testing = torch.arange(len(rows), device=device)[:, None] % HELD_OUT == 0
    return Sample(batch, torch.cat(finals), classes[batch.tokens], testing)


def _spectrum(sample: Sample) -> Plot:
    singular = torch.linalg.eigvalsh(sample.gram).clamp(min=1e-12).sqrt().flip(0)
    curve = dict(enumerate((singular / singular.sum()).log10().tolist(), 1))
    up = "log10 of the singular value's share"
    return Plot(title="Spectrum of the final states", across="index", up=up, curves={"": curve})


def probe(
    states: Tensor, targets: Callable[[Tensor], Tensor], prior: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Fit a linear probe to states [N, D], starting from the logits `prior`. `targets` maps indices to targets."""
    mean, std = states.mean(0), states.std(0) + 1e-6
    weight, bias = states.new_zeros(len(prior), states.shape[1], requires_grad=True), prior.clone().requires_grad_()
    # The learning rate falls with the width, and weight decay is strong: there are few states for so many weights.
    groups: list[dict[str, Any]] = [{"params": [weight], "weight_decay": 1.0}, {"params": [bias], "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=states.shape[1] ** -0.5 / 10)
    schedule, generator = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, PROBE_STEPS), torch.Generator().manual_seed(0)
    for picked in torch.randint(len(states), (PROBE_STEPS, PROBE_BATCH), generator=generator).to(states.device):
        adam.zero_grad()
        loss(F.linear((states[picked] - mean) / std, weight, bias), targets(picked)).backward()
        adam.step()
        schedule.step()
    return lambda others: F.linear((others - mean) / std, weight.detach(), bias.detach())


def _token_probes(sample: Sample) -> Plot:
    curve = {}
    for distance in range(1, FARTHEST + 1):
        counted = sample.batch.labelled(distance - 1) & sample.batch.reaches(distance)
        fitting, testing, later = counted & ~sample.testing, counted & sample.testing, ahead(sample.classes, distance)
        if fitting.sum() > 1 and testing.any():
            prior = (later[fitting].bincount(minlength=sample.class_count) + 1.0).log()
            fitted = probe(sample.final[fitting].float(), later[fitting].__getitem__, prior, F.cross_entropy)
            curve[distance] = F.cross_entropy(fitted(sample.final[testing].float()), later[testing]).item()
    return Plot(title=PROBES, across="tokens ahead", up="held-out cross-entropy", curves={"": curve})


@torch.no_grad()
def _recurrence(sample: Sample, network: Network) -> list[Plot]:
    """Plot the loss when the drafter alone reads the true tokens that follow one of the transformer's states."""
    if network.drafter is None or network.drafter.longest_draft is not None or network.drafter.attends:
        return []
    batch, embedded = sample.batch, network.llama.embed_tokens(sample.batch.tokens)
    starts = batch.reaches(1).flatten().nonzero()[:, 0]
    starts = starts[:: max(1, len(starts) // 2048)]

    def at(values: Tensor, distance: int) -> Tensor:
        return ahead(values, distance).flatten(0, 1)[starts]

    first = at(sample.final, 0)[:, None]
    recent = States(first, first, AttentionContext.of(torch.zeros_like(starts)[:, None], network.llama.config), {})
    curves: dict[str, dict[int, float]] = {"RNN": {}, "transformer": {}}
    drafts = network.drafter.draft(recent, lambda k: at(embedded, k)[:, None])
    for distance, states in zip(range(1, FARTHEST + 1), drafts, strict=False):
        if (counted := at(batch.labelled(distance), 0)).any():
            for name, each in (("RNN", states), ("transformer", at(sample.final, distance))):
                logits = (each[counted] @ network.head.T).float()
                curves[name][distance] = F.cross_entropy(logits, at(batch.labels, distance)[counted]).item()
    return [Plot(title="The drafter as an RNN", across="tokens read", up="next-token loss", curves=curves)]


def _bag_probes(sample: Sample, teacher: Tensor) -> Plot:
    """Plot the recall at each distance of the top 19 tokens of a probe for the bag x[t + 2 .. t + 20]."""
    distances, batch = range(2, FARTHEST + 1), sample.batch
    counted, spare = batch.labelled() & batch.reaches(2), sample.class_count
    windows = torch.stack([torch.where(batch.reaches(k), ahead(sample.classes, k), spare) for k in distances], dim=-1)
    fitting, testing = counted & ~sample.testing, counted & sample.testing
    known, hidden = windows[fitting], windows[testing]

    def bags(picked: Tensor) -> Tensor:
        return torch.zeros(len(picked), spare + 1, device=picked.device).scatter_(1, known[picked], 1)[:, :spare]

    prior = ((known.flatten().bincount(minlength=spare + 1)[:spare] + 1.0) / len(known)).log()
    logits = {"frequency alone": prior.expand(len(hidden), -1)}
    inputs = {"the teacher's target": ahead(teacher, 2).float(), "the student's state": sample.final.float()}
    for name, states in inputs.items():
        logits[name] = probe(states[fitting], bags, prior, F.binary_cross_entropy_with_logits)(states[testing])
    curves, in_bag = {}, {k: hidden[:, k - 2] < spare for k in distances}
    for name, each in logits.items():
        found = (each.topk(min(len(distances), spare)).indices[:, None] == hidden[..., None]).any(-1)
        curves[name] = {k: float(found[rows, k - 2].float().mean()) for k, rows in in_bag.items() if rows.any()}
    return Plot(title="Probes for the future bag of words", across="tokens ahead", up="recall", curves=curves)
