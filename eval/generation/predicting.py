"""Builds what decodes a model that was trained without NTP, such as the Belief State Transformer."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from megatron_ext.model.attention import AttentionContext
from megatron_ext.model.batch import Batch
from megatron_ext.model.llama import Llama
from megatron_ext.model.streams import Encoder, EncoderModel
from megatron_ext.objectives.base import Context, Corpus, Predictor
from megatron_ext.objectives.chosen import ObjectiveSpecs, predictor_of
from megatron_ext.parallel.tensor import TensorGroup


@torch.no_grad()
def load_predictor(
    chosen: ObjectiveSpecs, llama: Llama, eos: int, load: Callable[[nn.Module, str], object]
) -> Callable[[Tensor], Tensor] | None:
    """Return the map from final states to those that the head reads. `load` fills a module from its name's weights.

    The predictor's streams run once, on a lone EOS, and are not kept.
    """
    if (name := predictor_of(chosen)) is None:
        return None
    (kind, config), table = chosen[name], llama.embed_tokens.weight
    batch = Batch.unpack(torch.tensor([[[eos], [0], [-1]]], device=table.device))
    embedding, end = llama.embed_tokens(batch.tokens), {}
    for key, stream in config.streams(llama.config).items():
        if isinstance(stream, Encoder):
            load(encoder := EncoderModel(stream, TensorGroup()).to(table), f"objectives.{name}.{key}")
            end[key] = encoder.states(batch, embedding=embedding)[0, 0]
        else:
            end[key] = llama(embedding, AttentionContext.of(batch.positions, llama.config), range(stream.layer))[1][
                0, 0
            ]
    predictor = cast(Predictor, kind(config, Context(llama.config, corpus=Corpus.uniform(len(table), 2))))
    load(predictor.to(table).requires_grad_(False).eval(), f"objectives.{name}")
    return partial(predictor.predict, end=end)
