"""Defines `with_objectives`."""

import sys
from collections.abc import Sequence
from functools import wraps
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import torch

from data_pipeline.errors import InputError

from ..checkpoint.names import HEADS
from ..config.model import LlamaConfig
from ..model.streams import LayerState
from ..objectives.base import TEACHER, Context, Corpus
from ..objectives.chosen import ObjectiveSpecs, with_ntp
from ..objectives.registry import chosen_objectives
from .heads import PREFIX, Heads
from .model import WithObjectives
from .probing import head_fault, keeps_documents_apart, logits_fault, shape_of
from .trainer import adapt_trainer

Model = TypeVar("Model")


def with_objectives(
    model: Model,
    *,
    plugins: Sequence[str | Path] = (),
    corpus: Corpus | None = None,
    seed: int = 0,
    z_loss: float = 0,
    **objectives: dict[str, Any] | bool,
) -> Model:
    """Give a `transformers` causal language model these objectives, in place, and return it.

    Each keyword names an objective, and holds its keys or True. docs/transformers.md is the guide.
    """
    plain: Any = model
    if isinstance(model, WithObjectives):
        raise InputError("this model has objectives already; name them all in one call")
    settings = {name: {} if keys is True else keys for name, keys in objectives.items() if keys not in (None, False)}
    for name in (name for name, keys in settings.items() if not isinstance(keys, dict)):
        raise InputError(f"{name}: give it True, or its keys as in {name}={{'weight': 0.5}}")
    chosen = chosen_objectives(settings, list(map(str, plugins)))
    is_causal = hasattr(plain, "base_model") and plain.can_generate()
    if fault := (head_fault(plain) or logits_fault(plain)) if is_causal else "it is no causal language model":
        raise InputError(f"{', '.join(chosen) or 'ntp'}: {type(model).__name__} cannot have this, since {fault}")
    _check_supported(chosen, shape := shape_of(plain))
    context_length = getattr(plain.config, "max_position_embeddings", None) or 8192
    corpus = corpus or Corpus.uniform(shape.vocab_size, context_length)
    init_std = getattr(plain.config, "initializer_range", None) or Context.init_std
    heads = Heads(chosen, Context(shape, seed=seed, corpus=corpus, z_loss=z_loss, init_std=init_std))
    if plain.name_or_path and (file := _heads_beside(plain.name_or_path)):
        kept = heads.load(file)
        fates = [f"{name} {'keeps its head' if name in kept else 'starts afresh'}" for name in chosen if name != "ntp"]
        print(f"From {plain.name_or_path}: {'; '.join(fates)}", file=sys.stderr)

    plain._keeps_documents_apart, weight = keeps_documents_apart(plain), plain.get_output_embeddings().weight
    plain.objectives = heads.to(weight.device).train(plain.training)
    for parameter in heads.parameters():  # and not the buffers, which stay in fp32
        parameter.data = parameter.data.to(weight.dtype)
    plain.register_buffer("objective_steps", torch.tensor(0, device=weight.device))
    # So that `Trainer` does not miss them in the plain model's file.
    ours = [name for name in plain.state_dict() if name.startswith((PREFIX, "objective_steps"))]
    plain._keys_to_ignore_on_save = [*(plain._keys_to_ignore_on_save or ()), *ours]
    plain.__class__ = _class_with_objectives(type(model))
    if find_spec("accelerate"):  # without which there is no Trainer
        adapt_trainer()
    return model


def _check_supported(chosen: ObjectiveSpecs, shape: LlamaConfig) -> None:
    if not with_ntp(chosen)["ntp"][1].weight:
        raise InputError("ntp: at weight 0 the model could not generate; train that form with `foresight train`")
    for name, (kind, config) in chosen.items():
        if TEACHER in kind.reads:
            raise InputError(f"{name}: it needs a reverse teacher beside the model; train it with `foresight train`")
        if any(isinstance(each, LayerState) and each.layer >= shape.layers for each in config.streams(shape).values()):
            raise InputError(
                f"{name}: transformers gives the last layer's state only after the norm; use an earlier one"
            )


def _heads_beside(name_or_path: str) -> str | None:
    """Return the heads' file in the folder or the hub repository that the model came from, if it has one."""
    from transformers.utils import cached_file

    try:
        return cached_file(name_or_path, HEADS, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):  # a model that was built from a config may have any name
        return None


def _class_with_objectives(plain: Any) -> type:
    """Keep the class's name, for the saved config, and its signature, which `generate` and `Trainer` read."""

    @wraps(plain.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        named = dict(zip(list(signature(plain.forward).parameters)[1:], arguments, strict=False))
        return WithObjectives.forward(self, **named, **options)

    members = {"forward": forward, "from_pretrained": plain.from_pretrained, "__module__": plain.__module__}
    members["__reduce_ex__"] = lambda self, _: (_unpickled, (plain,), vars(self))
    return type(plain.__name__, (WithObjectives, plain), members)


def _unpickled(plain: Any) -> object:
    return object.__new__(_class_with_objectives(plain))
