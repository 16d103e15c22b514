"""A predictor proposes the next word. It is a model, its drafter run as an RNN or, in the tests, a script."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from data_pipeline.testbeds.base import EOS, Testbed
from megatron_ext.objectives.base import States

from ..generation.cache import Cache, Window
from ..generation.loading import Network

Predictor = Callable[[list[list[str]]], Tensor]  # maps B texts to next-word probabilities [B, V], on the CPU
TokenChooser = Callable[[Tensor], Tensor]  # maps those probabilities to tokens [B]


class ModelPredictor:
    """If every text is one word longer than in the previous call, only that word goes through the model."""

    def __init__(self, network: Network, testbed: Testbed, capacity: int) -> None:
        self.network, self.ids, self.capacity = network, testbed.ids, capacity
        self.last: list[list[str]] = []

    def __call__(self, texts: list[list[str]]) -> Tensor:
        return self.network.logits(self.final(texts)).float().softmax(-1).cpu()

    def final(self, texts: list[list[str]]) -> Tensor:
        """Return the final states [B, D] after each text's last word."""
        llama, head, lengths = self.network.llama, self.network.head, list(map(len, texts))
        if [text[:-1] for text in texts] == self.last:
            window = Window([length - 1 for length in lengths], 1, head.device)
        else:
            window = Window([0] * len(texts), max(lengths), head.device)
            self.cache = Cache(llama.config, len(texts), self.capacity, head, self.network.attention)
        self.last = list(map(list, texts))
        new = [[self.ids[word] for word in text[start:]] for text, start in zip(texts, window.starts, strict=True)]
        tokens = torch.tensor([each + [0] * (window.width - len(each)) for each in new], device=head.device)
        hidden = llama(llama.embed_tokens(tokens), self.cache.attention_context(window))[1]
        return llama.norm(hidden[range(len(texts)), [len(each) - 1 for each in new]])


class RecurrentPredictor(ModelPredictor):
    """The transformer reads only the first word, and the drafter takes it from there, a word at each call."""

    def final(self, texts: list[list[str]]) -> Tensor:
        network = self.network
        assert network.drafter
        if len(texts[0]) == 1:
            first = super().final(texts)[:, None]
            attention_context = self.cache.attention_context(Window([0] * len(texts), 1, first.device))
            self.states = network.drafter.draft(States(first, first, attention_context, {}), lambda _: self.embedding)
            return first[:, 0]
        tokens = torch.tensor([[self.ids[text[-1]]] for text in texts], device=network.head.device)
        self.embedding: Tensor = network.llama.embed_tokens(tokens)
        return next(self.states)


def complete(
    predictor: Predictor, testbed: Testbed, prompts: Sequence[list[str]], choose: TokenChooser | None = None
) -> list[list[str]]:
    """Continue each prompt up to EOS or a full row, greedily by default, and return the continuations."""
    texts = list(map(list, prompts))
    while any(len(text) < testbed.seq_len and text[-1] != EOS for text in texts):
        probs = predictor(texts)
        for text, token in zip(texts, (choose(probs) if choose else probs.argmax(-1)).tolist(), strict=True):
            text.append(EOS if text[-1] == EOS else testbed.vocabulary[token])
    outputs = [text[len(prompt) : testbed.seq_len] for text, prompt in zip(texts, prompts, strict=True)]
    return [words[: words.index(EOS) + 1] if EOS in words else words for words in outputs]


def sampler(seed: int, min_prob: float = 0) -> TokenChooser:
    """Return a function that samples at temperature 1 from the top word and those above `min_prob`."""
    generator = torch.Generator().manual_seed(seed)

    def choose(probs: Tensor) -> Tensor:
        allowed = (probs > min_prob) | (probs == probs.amax(-1, keepdim=True))
        return torch.multinomial(probs * allowed, 1, generator=generator)[:, 0]

    return choose
