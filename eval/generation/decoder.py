"""Generates continuations of prompts, as text that can be streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import tokenizers
import torch
from pydantic import Field

from data_pipeline.chat import matching_special_tokens
from data_pipeline.errors import InputError
from megatron_ext.config.section import Amount, Count, Section, Size, parse_section
from megatron_ext.launch.devices import chosen_devices

from ..models import Model
from .costs import cycle_costs
from .draft_length import AdaptiveDraftLength, DraftLengthPolicy
from .loading import Source
from .session import DecodingSession, Sampler

DRAFT_VOCABULARY = 8192  # used where the model's is over twice as large
LONGEST_DRAFT = 256
CONTEXT = 8  # tokens that are decoded again, since a token's text can depend on those before it


class Detokenizer:
    """The detokenizer holds back an incomplete character, and text that may be the start of a stop string."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self.tokenizer, self.stops, self.stopped = tokenizer, stops, False
        self._decoded, self._pending, self._held = prompt[-CONTEXT:], list[int](), ""
        while self._decode(self._decoded).startswith("\ufffd") and len(self._decoded) > 1:
            self._decoded.pop(0)  # the cut fell inside a character

    def add(self, token: int) -> str:
        self._pending.append(token)
        return self._release(last=False)

    def end(self) -> str:
        return "" if self.stopped else self._release(last=True)

    def _release(self, last: bool) -> str:
        before, text = self._decode(self._decoded), self._decode(self._decoded + self._pending)
        if last or not text.endswith("\ufffd") or len(self._pending) > 4 * CONTEXT:
            # Stray bytes can spoil a run of bytes before them, which has been shown already.
            self._held += text[len(before) :] if text.startswith(before) else self._decode(self._pending)
            self._decoded, self._pending = self._pending, []
        if found := [at for stop in self.stops if (at := self._held.find(stop)) >= 0]:
            self.stopped = True
            return self._held[: min(found)]
        begun = (size for stop in self.stops for size in range(len(stop)) if self._held.endswith(stop[:size]))
        ready = len(self._held) - (0 if last else max(begun, default=0))
        text, self._held = self._held[:ready], self._held[ready:]
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


class Request(Section):
    max_new_tokens: Annotated[Count, Field(le=1 << 20)] = 128
    temperature: Amount = 0.0
    top_k: Size | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop: list[str] = []
    seed: Annotated[Count, Field(lt=1 << 63)] = 0
    draft: str | int = "auto"  # or none, or a length
    chat: bool = False  # then a prompt is a user's turn


@dataclass
class Completion:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # includes the EOS or the stop string that ended it
    ended_by: Literal["length", "eos", "stop"] | None = None


class Decoder:
    def __init__(
        self,
        model: str | Path,
        device: str | None = None,
        drafter: str | None = None,
        draft_vocabulary: int | None = None,
        plugins: Sequence[str | Path] = (),
    ) -> None:
        """Load `model`: a run, a checkpoint, a Llama folder or a hub name. `draft_vocabulary=0` means every token."""
        where = torch.device(chosen_devices([device] if device else [])[0])
        self.model = Model.named(str(model))
        source = self.source = Source.of(self.model)
        if draft_vocabulary is None:
            draft_vocabulary = DRAFT_VOCABULARY if source.config.vocab_size > 2 * DRAFT_VOCABULARY else 0
        elif len(source.frequent) < draft_vocabulary < source.config.vocab_size:
            raise InputError(f"--draft-vocabulary: the model lists only its {len(source.frequent):,} commonest tokens")
        files = list(map(Path, plugins))
        self.network = source.network(where, source.drafter(drafter, files), draft_vocabulary, files)
        self.policy = DraftLengthPolicy(0)  # holds the draft statistics of the last call

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Completion]:
        """Return a completion for each prompt, decoded in one batch. The options are the fields of `Request`."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        completions = [Completion() for _ in prompts]
        for _ in self._decode(prompts, parse_section(Request, options), completions):
            pass
        return completions

    def stream(self, prompts: str | Sequence[str], **options: Any) -> Iterator[tuple[int, str]]:
        """Yield a prompt's index and the next piece of its text, as it is generated."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return self._decode(prompts, parse_section(Request, options), [Completion() for _ in prompts])

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        if chat and not self.source.chat:
            raise InputError(f"chat: {self.model.name} has no chat template; train it on data prepared with --chat")
        try:
            if chat and self.source.chat:
                tokens = self.source.chat.encode(self._for_chats, [{"role": "user", "content": prompt}], reply=True)[0]
            else:
                tokens = self.source.tokenizer.encode(prompt).ids or [self.source.bos or 0]
        except TypeError:
            raise InputError("a prompt is not valid UTF-8 text") from None
        if (last := max(tokens)) >= self.source.config.vocab_size:
            raise InputError(f"a prompt holds {self.source.tokenizer.id_to_token(last)}, which has no embedding")
        if len(tokens) > (limit := self.source.context):
            raise InputError(f"a prompt has {len(tokens):,} tokens, past the model's context of {limit:,}; shorten it")
        return tokens

    @cached_property
    def _for_chats(self) -> tokenizers.Tokenizer:
        return matching_special_tokens(self.source.tokenizer)

    @torch.inference_mode()
    def _decode(
        self, prompts: Sequence[str], request: Request, completions: list[Completion]
    ) -> Iterator[tuple[int, str]]:
        encoded = [self.encode(prompt, request.chat) for prompt in prompts]
        if not (encoded and request.max_new_tokens):
            return
        generator = torch.Generator(self.network.head.device).manual_seed(request.seed)
        sampler = Sampler(generator, request.temperature, request.top_k, request.top_p)
        policy = self.policy = self._policy(str(request.draft), len(encoded), sampler)
        session = DecodingSession(self.network, encoded, request.max_new_tokens + 2 * policy.length, sampler)
        texts, new = [Detokenizer(self.source.tokenizer, each, request.stop) for each in encoded], session.start()
        while True:
            for row, (completion, text) in enumerate(zip(completions, texts, strict=True)):
                if piece := self._extend(new[row], completion, text, request.max_new_tokens):
                    completion.text += piece
                    yield row, piece
            if not any(active := [each.ended_by is None for each in completions]):
                return
            new = session.advance(policy, active)

    def _extend(self, tokens: list[int], completion: Completion, text: Detokenizer, limit: int) -> str:
        piece = ""
        for token in tokens:
            completion.tokens.append(token)
            piece += "" if (eos := token in self.source.eos) else text.add(token)
            if eos or text.stopped or len(completion.tokens) == limit:
                piece += text.end()
                completion.ended_by = "stop" if text.stopped else "eos" if eos else "length"
                break
        return piece

    def _policy(self, draft: str, rows: int, sampler: Sampler) -> DraftLengthPolicy:
        drafter = self.network.drafter
        if draft in ("none", "0") or (draft == "auto" and drafter is None):
            return DraftLengthPolicy(0)
        if draft == "auto":
            return AdaptiveDraftLength(cycle_costs(self.network, rows, sampler))
        if not draft.isdecimal():
            raise InputError(f"draft: it should be none, auto or a length, not {draft!r}")
        if drafter is None:
            raise InputError(f"draft: {self.model.name} has no head that drafts; use none or auto")
        if int(draft) > (longest := drafter.longest_draft or LONGEST_DRAFT):
            raise InputError(f"draft: {drafter.name} drafts up to {longest} tokens here; lower it")
        return DraftLengthPolicy(int(draft))
