"""Loads the modules that generate from a run, an export or a plain Llama."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from data_pipeline.errors import InputError, about
from data_pipeline.tokenizer import FILES, load_tokenizer
from megatron_ext.checkpoint.boxes import TensorFiles
from megatron_ext.checkpoint.export import ABOUT, FREQUENT, HEADS, tokenizer_of
from megatron_ext.checkpoint.hugging_face import read_config, read_fields
from megatron_ext.checkpoint.pretrained import open_weights
from megatron_ext.checkpoint.store import WEIGHT, load_weights
from megatron_ext.config.model import LlamaConfig
from megatron_ext.engine.backends import attention_backends
from megatron_ext.model.llama import Llama
from megatron_ext.objectives.base import Context, Corpus, Drafter
from megatron_ext.objectives.registry import Registry
from megatron_ext.parallel.tensor import TensorGroup

from ..models import Model


@dataclass(frozen=True)
class Network:
    llama: Llama
    head: Tensor  # [V, D]
    drafter: Drafter | None = None
    draft_tokens: Tensor | None = None  # the part of the vocabulary that drafts come from, if not all of it
    attention: str = "sdpa"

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
    attention: str = "auto"  # a run's `speed.attention`

    @classmethod
    def of(cls, model: Model) -> "Source":
        if (checkpoint := model.checkpoint) is not None:
            run, files, saved = checkpoint.record.run, checkpoint.tensors(), tokenizer_of(checkpoint)
            tokenizer = tokenizers.Tokenizer.from_str(saved.files(run.adds_bos)[FILES[0]].decode())
            tokenizer.encode_special_tokens = True
            frequent = _json(checkpoint.run.tokenizer / FREQUENT) or []
            return cls(
                run.model, run.seq_len, run.export_dtype, tokenizer, saved.bos, frozenset([saved.eos]),
                files, files, WEIGHT, run.objectives, frequent,
                model.run.recipe().speed.attention if model.run else "auto",
            )  # fmt: skip
        folder = model.folder
        config, fields, weights = read_config(str(folder)), read_fields(str(folder)), open_weights(folder)
        eos = (_json(folder / "generation_config.json") or {}).get("eos_token_id", fields.get("eos_token_id"))
        heads = TensorFiles.whole(folder, [HEADS]) if (folder / HEADS).exists() else None
        return cls(
            config=config,
            context=fields.get("max_position_embeddings", 2048),
            dtype=str(weights.dtype("model.embed_tokens.weight")).removeprefix("torch."),
            tokenizer=_tokenizer_in(folder),
            bos=fields.get("bos_token_id"),
            eos=frozenset(eos if isinstance(eos, list) else [] if eos is None else [eos]),
            weights=weights,
            heads=heads,
            prefix="",
            objectives=(_json(folder / ABOUT) or {}).get("objectives", {}) if heads else {},
            frequent=_json(folder / FREQUENT) or [],
        )

    def network(self, device: torch.device, drafter: Drafter | None, draft_vocabulary: int) -> Network:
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
        return Network(llama, head, drafter.to(device, dtype) if drafter else None, tokens, attention)

    def drafter(self, name: str | None, plugins: list[Path]) -> Drafter | None:
        """Load the named drafter or, by default, the one that can draft furthest."""
        with about("--plugin"):
            registry = Registry(plugins)
            kinds = {each: registry[each] for each in self.objectives if each in registry.names}
        context = Context(self.config, corpus=Corpus.uniform(self.config.vocab_size, 2))
        drafters = {each: kind for each, kind in kinds.items() if issubclass(kind, Drafter)}
        offered = {each: kind(kind.Config(**self.objectives[each]), context) for each, kind in drafters.items()}
        if name and name not in offered:
            raise InputError(f"--drafter: the model has {', '.join(offered) or 'no head that drafts'}, not {name}")
        if not (offered and self.heads):
            return None
        name = name or max(offered, key=lambda each: offered[each].longest_draft or torch.inf)
        load_weights(offered[name], self.heads, f"{self.prefix}objectives.{name}")
        return offered[name].requires_grad_(False).eval()


def _json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.exists() else None
    except ValueError:
        raise InputError(f"{file} is not valid JSON; copy it again") from None


def _tokenizer_in(folder: Path) -> tokenizers.Tokenizer:
    """Load the folder's tokenizer, keeping how it treats BOS and text that spells a special token."""
    if not (folder / FILES[0]).exists():
        return load_tokenizer(str(folder)).backend
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / FILES[0]))
    tokenizer.encode_special_tokens = bool((_json(folder / FILES[1]) or {}).get("split_special_tokens"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
