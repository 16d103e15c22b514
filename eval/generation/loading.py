"""Loads the modules that generate from a run, an export or a plain Llama."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.chat import ChatTemplate
from data_pipeline.errors import InputError, about
from data_pipeline.hugging_face import GENERATION_CONFIG, TOKENIZER_FILES, ModelFolder
from megatron_ext.checkpoint.boxes import TensorFiles
from megatron_ext.checkpoint.export import FREQUENT, tokenizer_files, tokenizer_of
from megatron_ext.checkpoint.hugging_face import read_config
from megatron_ext.checkpoint.pretrained import EMBEDDING, Pretrained, inference_tokenizer, whole_llama
from megatron_ext.checkpoint.store import WEIGHT, load_weights
from megatron_ext.config.model import LlamaConfig
from megatron_ext.engine.backends import attention_backends
from megatron_ext.model.llama import Llama
from megatron_ext.objectives.base import Context, Corpus, Drafter
from megatron_ext.objectives.registry import Registry, chosen_objectives
from megatron_ext.parallel.tensor import TensorGroup

from ..models import Model
from .predicting import load_predictor


@dataclass(frozen=True)
class Network:
    llama: Llama
    head: Tensor  # [V, D]
    drafter: Drafter | None = None
    draft_tokens: Tensor | None = None  # the part of the vocabulary that drafts come from, if not all of it
    attention: str = "sdpa"
    predict: Callable[[Tensor], Tensor] | None = None  # from the final states to what the head reads, if that differs

    def logits(self, final: Tensor) -> Tensor:
        """Return the next token's logits [..., V] after final states [..., D]."""
        return F.linear(self.predict(final) if self.predict else final, self.head)

    @cached_property
    def draft_head(self) -> Tensor:
        return self.head if self.draft_tokens is None else self.head[self.draft_tokens]


@dataclass(frozen=True)
class Source:
    """A source holds a model's config, tokenizer and weight files, whichever format it is stored in."""

    config: LlamaConfig
    context: int
    dtype: str
    tokenizer: tokenizers.Tokenizer
    bos: int | None
    eos: frozenset[int]
    weights: TensorFiles
    heads: TensorFiles | None
    prefix: str  # of the tensors' names
    objectives: dict[str, dict[str, Any]]
    frequent: list[int]  # tokens, the commonest first
    chat: ChatTemplate | None
    attention: str = "auto"  # a run's `speed.attention`
    lone_eos: int | None = None  # the token that a predictor decodes with, for a model that is no plain Llama

    @classmethod
    def of(cls, model: Model) -> "Source":
        if (checkpoint := model.checkpoint) is not None:
            checkpoint.verify()
            run, weights, files = checkpoint.record.run, checkpoint.tensors(), tokenizer_files(checkpoint)
            tokenizer = tokenizers.Tokenizer.from_str(files[TOKENIZER_FILES[0]].decode())
            settings = json.loads(files[TOKENIZER_FILES[1]])
            tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
            bos, eos = _special_ids(json.loads(files[GENERATION_CONFIG]))
            return cls(
                run.model, run.seq_len, run.export_dtype, tokenizer, bos, eos,
                weights, weights, WEIGHT, run.objectives, _frequent_in(checkpoint.run.tokenizer),
                ChatTemplate.in_config(settings),
                model.run.recipe().speed.attention if model.run else "auto",
                tokenizer_of(checkpoint).eos if run.not_a_llama else None,
            )  # fmt: skip
        folder, exported = ModelFolder(model.folder), Pretrained(model.folder)
        weights = whole_llama(folder.path, config := read_config(folder))
        heads = exported.heads()
        (bos, eos), (tokenizer, settings) = _special_ids(folder.generation()), inference_tokenizer(folder)
        return cls(
            config=config,
            context=folder.config().get("max_position_embeddings", 2048),
            dtype=str(weights.dtype(EMBEDDING)).removeprefix("torch."),
            tokenizer=tokenizer,
            bos=bos,
            eos=eos,
            weights=weights,
            heads=heads,
            prefix="",
            objectives=exported.objectives if heads else {},
            frequent=_frequent_in(folder.path),
            chat=ChatTemplate.in_config(settings),
        )

    def network(
        self, device: torch.device, drafter: Drafter | None, draft_vocabulary: int, plugins: Sequence[Path] = ()
    ) -> Network:
        dtype = torch.float32 if device.type == "cpu" else getattr(torch, self.dtype)
        with torch.device("meta"):
            llama = Llama(self.config, TensorGroup()).to(dtype)
        load_weights(llama.to_empty(device=device).requires_grad_(False).eval(), self.weights, f"{self.prefix}model")
        head: Tensor = llama.embed_tokens.weight
        if not self.config.tie_embeddings:
            self.weights.require(name := f"{self.prefix}lm_head.weight", tuple(head.shape))
            head = self.weights.read(name, dtype).to(device)
        restricted = drafter and 0 < draft_vocabulary <= min(len(self.frequent), len(head) - 1)
        tokens = torch.tensor(self.frequent[:draft_vocabulary], device=device) if restricted else None
        # `auto` picks PyTorch's own kernel: a decoding step is too small to repay FlashAttention 4's compilation.
        usable, wanted = attention_backends(device, dtype, [self.config]), self.attention.replace("auto", "varlen")
        attention = next((name for name in usable if name.startswith(wanted)), "sdpa")
        predict = None
        if self.lone_eos is not None:
            known, files = ["ntp", *Registry(plugins).names], list(map(str, plugins))
            chosen = chosen_objectives(
                {each: self.objectives[each] for each in self.objectives if each in known}, files
            )
            predict = load_predictor(
                chosen, llama, self.lone_eos, lambda module, name: load_weights(module, self.weights, WEIGHT + name)
            )
            if predict is None:
                raise InputError(
                    "the model was trained with objectives.ntp.weight=0, and none of its objectives decodes; "
                    "if a plug-in's does, give --plugin"
                )
        return Network(llama, head, drafter.to(device, dtype) if drafter else None, tokens, attention, predict)

    def drafter(self, name: str | None, plugins: list[Path]) -> Drafter | None:
        """Load the named drafter or, by default, the one that can draft furthest."""
        with about("--plugin"):
            registry = Registry(plugins)
            kinds = {each: registry[each] for each in self.objectives if each in registry.names}
        context = Context(self.config, corpus=Corpus.uniform(self.config.vocab_size, 2), init_std=None)
        drafters = {each: kind for each, kind in kinds.items() if issubclass(kind, Drafter)}
        offered = {each: kind(kind.Config(**self.objectives[each]), context) for each, kind in drafters.items()}
        if name and name not in offered:
            raise InputError(f"--drafter: the model has {', '.join(offered) or 'no head that drafts'}, not {name}")
        if not (offered and self.heads):
            return None
        name = name or max(offered, key=lambda each: offered[each].longest_draft or torch.inf)
        load_weights(offered[name], self.heads, f"{self.prefix}objectives.{name}")
        return offered[name].requires_grad_(False).eval()


def _special_ids(generation: dict[str, Any]) -> tuple[int | None, frozenset[int]]:
    eos = generation.get("eos_token_id", [])
    return generation.get("bos_token_id"), frozenset(eos if isinstance(eos, list) else [eos])


def _frequent_in(folder: Path) -> list[int]:
    try:
        return json.loads((folder / FREQUENT).read_bytes()) if (folder / FREQUENT).exists() else []
    except ValueError:
        raise InputError(f"{folder / FREQUENT} is not valid JSON; copy it again") from None
