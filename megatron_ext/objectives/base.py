"""What an objective declares, what it is given, and what it gives back."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import field_validator
from torch import Tensor, nn

from ..config.model import LlamaConfig, PerformanceConfig
from ..config.section import Amount, Count, Section
from ..model.attention import AttentionContext
from ..model.batch import Batch
from ..model.initialize import initialize
from ..model.streams import Encoder, LayerState, Stream, width_of
from ..parallel.layers import Embedding, Sharded
from ..parallel.tensor import TensorGroup

TEACHER = "teacher"  # the stream of the frozen reverse model


class ObjectiveConfig(Section):
    weight: Amount = 1.0
    schedule: list[tuple[Count, Amount]] = []  # [step, factor on the weight], joined by straight lines
    # Ours: at full strength from the first step, a head that has learnt nothing yet damages the backbone for good.
    backbone_weight: Amount = 0.25
    backbone_warmup: Count = 500

    @field_validator("schedule")
    @classmethod
    def _steps_rise(cls, points: list[tuple[int, float]]) -> list[tuple[int, float]]:
        if any(before[0] >= after[0] for before, after in pairwise(points)):
            raise ValueError("its steps must rise, as in [[900, 1], [901, 0.3]]")
        return points

    def weight_at(self, step: int) -> float:
        factor = self.schedule[0][1] if self.schedule else 1.0
        for (start, before), (stop, after) in pairwise(self.schedule):
            if step > start:
                factor = after if step >= stop else before + (after - before) * (step - start) / (stop - start)
        return self.weight * factor

    def backbone_weight_at(self, step: int) -> float:
        """Return the factor on the gradient that flows from this objective into the backbone."""
        return self.backbone_weight * (min(1, step / self.backbone_warmup) if self.backbone_warmup else 1)

    @property
    def clipped_alone(self) -> bool:
        """Say whether its parameters have a clipping norm of their own. A shared one lets them damp the backbone."""
        return (self.backbone_weight, self.backbone_warmup) != (1, 0)

    def distances(self) -> dict[str, int]:
        """Return the keys whose values a row must be longer than, or a term would never count."""
        return {"horizon": horizon} if isinstance(horizon := getattr(self, "horizon", None), int) else {}

    def products(self, model: LlamaConfig) -> float:
        """Estimate the multiply-adds for one token in a forward pass. The pipeline split takes them into account."""
        return model.layer_products

    def streams(self, model: LlamaConfig) -> Mapping[str, Encoder | LayerState]:
        """Declare what must ride the pipeline for this objective, by the names that `States.stream` takes."""
        return {}


@dataclass(frozen=True)
class Corpus:
    """Counts over the training data, as fp64."""

    token_counts: Tensor  # [V]
    document_counts: Tensor  # [V], how many documents hold each token
    documents: float
    label_counts: Tensor  # [T + 1], how many documents (their parts in one row) have n labels

    @classmethod
    def uniform(cls, vocab_size: int, seq_len: int) -> "Corpus":
        """Return uniform counts, for building a model with no data at hand."""
        ones = torch.ones(vocab_size + seq_len + 1, dtype=torch.double)
        return cls(ones[:vocab_size], ones[:vocab_size], 1, ones[vocab_size:])


@dataclass(frozen=True)
class Context:
    """What an objective is built from."""

    model: LlamaConfig
    group: TensorGroup = field(default_factory=TensorGroup)
    seed: int = 0
    teacher_dim: int = 0
    corpus: Corpus | None = None
    speed: PerformanceConfig = field(default_factory=lambda: PerformanceConfig(attention="sdpa", losses="torch"))
    z_loss: float = 0
    init_std: float | None = 0.02  # of its sharded layers; None leaves them empty, for a caller that fills them

    def beside(self, streams: Mapping[str, Stream]) -> "Context":
        return replace(self, teacher_dim=width_of(streams[TEACHER], self.model)) if TEACHER in streams else self


@dataclass(frozen=True)
class States:
    """One micro-batch at the end of the pipeline. Every tensor rank holds all of these, whole."""

    trunk: Tensor  # [B, T, D], the residual stream before the last layer
    final: Tensor  # [B, T, D], after the final norm: what the output head reads
    geometry: AttentionContext  # for transformer layers of the objective's own
    extras: dict[str, Tensor]

    @property
    def embedding(self) -> Tensor:
        """Return each token's input embedding [B, T, D]."""
        return self._extra("embedding")

    @property
    def teacher(self) -> Tensor:
        """Return the reverse model's states [B, T, teacher_dim]. At j it has read from the document's end back to j."""
        return self._extra(TEACHER)

    def stream(self, name: str) -> Tensor:
        """Return the states [B, T, its width] of a stream that the objective's config declares."""
        if name not in self.extras:
            raise LookupError(f"an objective that uses states.stream({name!r}) must declare it in Config.streams")
        return self.extras[name]

    def _extra(self, name: str) -> Tensor:
        if name not in self.extras:
            raise LookupError(f'an objective that uses states.{name} must declare reads = ("{name}",)')
        return self.extras[name]


class Term(NamedTuple):
    """A sum with a count of its own. Terms that differ only in depth are averaged."""

    name: str = ""
    depth: int = 1


@dataclass(frozen=True)
class CrossEntropy:
    """`states` [B, T, D] predict, through the output head, the label of position t + `distance`."""

    states: Tensor
    distance: int = 0
    z_loss: float = 0  # the factor on an added logsumexp^2, which the term's own figure leaves out
    distil: bool = False  # then `states` get the gradient of `Divergence` instead, and the head keeps this one


@dataclass(frozen=True)
class Tokens:
    """`states` [B, N, D] predict `tokens` [B, N] through the output head. N is the objective's own, as for pairs."""

    states: Tensor
    tokens: Tensor


@dataclass(frozen=True)
class SoftTargets:
    """Cross-entropy of `states` [B, T, D], through `head`, against `probs` [B, T, K] on `tokens` [B, T, K]."""

    states: Tensor
    head: Embedding  # the objective's own
    tokens: Tensor
    probs: Tensor  # they sum to 1 wherever the position counts


@dataclass(frozen=True)
class Divergence:
    """KL from the model's own distribution at t + `distance` to that of `states`. Only `states` get a gradient."""

    states: Tensor
    distance: int


@dataclass(frozen=True)
class BagOfWords:
    """Binary cross-entropy of head(`states`) + `bias` against the set of `sizes` tokens from t + `distance` on."""

    states: Tensor
    bias: Tensor  # [V]
    weights: Tensor  # [V]
    distance: int
    sizes: Tensor  # [B, T]
    max_size: int


@dataclass(frozen=True)
class ZLoss:
    """Reports logsumexp^2 of the model's own logits at `states`. Its gradient comes with NTP's `CrossEntropy`."""

    states: Tensor


# A loss at each position [B, T], or a request that the chunked vocabulary pass turns into one.
Request = CrossEntropy | Tokens | SoftTargets | Divergence | BagOfWords | ZLoss
Loss = Tensor | Request


class _DrawnOnceBuilt(ABCMeta):
    """Draws an objective's sharded layers after its `__init__`, since their values depend on their names."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        objective = super().__call__(*arguments, **keywords)
        name, (seed, std) = getattr(objective, "name", ""), objective._drawn_by
        weights = [part.weight for part in objective.modules() if isinstance(part, Sharded)]
        if any(not weight.is_inference() and weight._version for weight in weights):
            raise ValueError(f"objective {name} fills a sharded layer, whose weights are drawn later; give it `std`")
        if std is not None:
            initialize(objective, seed, std, f"objectives.{name}")
        return objective


class Objective(nn.Module, metaclass=_DrawnOnceBuilt):
    name: ClassVar[str]  # its key under `objectives` in a recipe
    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    reads: ClassVar[tuple[Literal["embedding", "teacher"], ...]] = ()  # besides the trunk and the final state

    def __init__(self, config: Any, context: Context) -> None:
        super().__init__()
        self.config, self._drawn_by = config, (context.seed, context.init_std)

    @abstractmethod
    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        """Return what each position [B, T] adds to each term's count. It is usually a mask; 0 leaves a position out."""

    @abstractmethod
    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        """Return the losses of the terms in `counts`. Where a position is left out, any finite value will do."""

    def term_weight(self, name: str) -> float:
        return 1.0


class Predictor(Objective):
    """An objective that predicts the next token in the plain head's place, where NTP's weight is 0."""

    @abstractmethod
    def predict(self, final: Tensor, end: Mapping[str, Tensor]) -> Tensor:
        """Map final states [..., D] to those that the output head reads.

        `end` has each of its streams' state at a document's end, in a shape that broadcasts. Decoding takes a lone EOS.
        """


Following = Callable[[int], Tensor]  # k -> [B, W, D], the embedding of the token k places after each position


class Drafter(Objective):
    """An objective whose heads can also draft tokens, for speculative decoding."""

    attends: ClassVar[bool] = False  # to earlier positions, with the geometry that it is given

    @property
    def longest_draft(self) -> int | None:
        return None

    @abstractmethod
    def draft(self, recent: States, following: Following) -> Iterator[Tensor]:
        """Yield, for k = 1, 2, ..., the states [B, D] from which the output head predicts x[t + 1 + k].

        `recent` holds the last W verified positions, up to t; W is 1 unless it `attends`. `following` knows the tokens
        up to x[t + k], drafts included, when state k is asked for.
        """
