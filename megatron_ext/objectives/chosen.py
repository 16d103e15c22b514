"""Says what follows from a choice of objectives: their order, their streams, and who predicts the next token."""

from collections.abc import Mapping

from data_pipeline.errors import InputError

from ..config.model import LlamaConfig
from ..model.streams import Encoder, LayerState, Stored, Stream
from .base import TEACHER, Objective, ObjectiveConfig, Predictor
from .ntp import NextToken

ObjectiveSpecs = Mapping[str, tuple[type[Objective], ObjectiveConfig]]


def with_ntp(chosen: ObjectiveSpecs) -> ObjectiveSpecs:
    """Add NTP to the objectives. It comes first, since the others compare themselves with its distributions."""
    return {NextToken.name: (NextToken, NextToken.Config()), **dict(sorted(chosen.items()))}


def reads_teacher(chosen: ObjectiveSpecs) -> bool:
    return any(TEACHER in kind.reads for kind, _ in chosen.values())


def teacher_stream(shape: LlamaConfig, layer: int | None = None) -> Encoder:
    return Encoder(shape, reverse=True, trained=False, shares_embedding=False, layer=layer)


def given_streams(teacher: LlamaConfig | None, layer: int | None = None, stored: bool = False) -> dict[str, Stream]:
    """Return the streams that a job supplies, which any objective may read."""
    return {TEACHER: Stored(teacher.dim) if stored else teacher_stream(teacher, layer)} if teacher else {}


def declared_streams(chosen: ObjectiveSpecs, model: LlamaConfig) -> dict[str, Stream]:
    """Return the objectives' own streams, each named `objective.stream`."""
    streams: dict[str, Stream] = {}
    for owner, (_, config) in sorted(chosen.items()):
        for name, stream in config.streams(model).items():
            if fault := _fault_of(name, stream, model):
                raise InputError(f"objectives.{owner}: its stream {name!r} {fault}")
            streams[f"{owner}.{name}"] = stream
    return streams


def predictor_of(chosen: ObjectiveSpecs) -> str | None:
    """Name the objective that predicts the next token in the plain head's place, as one does where NTP is off."""
    if with_ntp(chosen)[NextToken.name][1].weight:
        return None
    return next((name for name, (kind, _) in sorted(chosen.items()) if issubclass(kind, Predictor)), None)


def _fault_of(name: str, stream: object, model: LlamaConfig) -> str | None:
    if not name.isidentifier() or name in ("embedding", TEACHER):
        return "needs another name"
    if isinstance(stream, LayerState):
        return None if 0 <= stream.layer <= model.layers else f"is after layer {stream.layer}, of {model.layers}"
    if not isinstance(stream, Encoder):
        return "must be an Encoder or a LayerState"
    if not stream.trained:
        return "is an encoder that is not trained, and only the teacher has weights to load"
    if stream.shares_embedding and stream.model.dim != model.dim:
        return "shares the embedding, so it needs the model's width"
    return None if 0 < stream.layers <= stream.model.layers else f"is after a layer that its {stream.model.layers} lack"
