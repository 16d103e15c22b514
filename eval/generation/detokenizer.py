"""Turns one row's tokens into text that can be streamed."""

from collections.abc import Sequence

import tokenizers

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
