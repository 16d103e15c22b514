"""NTP and NextLat's KL, forward and backward: the chunked pass against plain autograd and the bare matrix products.

python benchmarks/loss_pass.py [--tokens 2048 --dim 256 --vocab 32000 --horizon 2]
"""

import argparse
import json
import tempfile
import time

import torch
import torch.nn.functional as F

from megatron_ext.kernels.vocabulary import CHUNK_TOKENS, VocabularyPass
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup


def autograd(head, final, guesses, labels):
    """The logits of the final states are computed once, and reused as every depth's target."""
    logits = final @ head.weight.T
    loss = F.cross_entropy(logits, labels)
    for depth, guess in enumerate(guesses, 1):
        target = logits.detach().roll(-depth, 0).log_softmax(-1)
        ours = (guess @ head.weight.detach().T).log_softmax(-1)
        loss = loss + F.kl_div(ours, target, log_target=True, reduction="batchmean")
    loss.backward()
    return loss.item()


def chunked(head, final, guesses, labels):
    vocabulary, scale = VocabularyPass(head), torch.full([len(labels)], 1 / len(labels))
    _, own = vocabulary.cross_entropy(final, labels, scale)
    for depth, guess in enumerate(guesses, 1):
        vocabulary.divergence(guess, own[torch.arange(len(labels)).roll(-depth)], scale)
    loss = vocabulary.total()
    loss.backward()
    return loss.item()


def bag_of_words(tau):
    def run(head, final, guesses, labels):
        vocabulary, count, vocab = VocabularyPass(head), len(labels), len(head.weight)
        windows = F.pad(labels, (0, tau - 2)).unfold(0, tau - 1, 1)
        sizes, scale = torch.full([count], tau - 1), torch.full([count], 1 / count / (tau - 1))
        vocabulary.bag_of_words(final, torch.full([vocab], -8.0), torch.ones(vocab), windows, sizes, scale)
        loss = vocabulary.total()
        loss.backward()
        return loss.item()

    return run


@torch.no_grad()
def products(head, final, guesses, labels):
    logits = torch.empty(CHUNK_TOKENS["cpu"], len(head.weight))
    gradient = torch.zeros_like(head.weight)
    for states in (final, *guesses):
        for part in states.split(len(logits)):
            torch.mm(part, head.weight.T, out=logits[: len(part)]) @ head.weight
            if states is final:
                gradient.addmm_(logits[: len(part)].T, part)


def peak_bytes(work):
    """Of the tensors that `work` allocates, gradients included."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        with open(trace.name) as file:  # noqa: PTH123
            events = [event for event in json.load(file)["traceEvents"] if event["name"] == "[memory]"]
    changes = torch.tensor([event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])])
    return int(changes.cumsum(0).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "tokens": 2048,
        "dim": 256,
        "vocab": 32_000,
        "horizon": 2,
        "threads": 1,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    torch.set_num_threads(size.threads)
    torch.manual_seed(0)
    head = Embedding(size.vocab, size.dim, TensorGroup())
    torch.nn.init.normal_(head.weight, std=0.02)
    final, *guesses = (torch.randn(size.tokens, size.dim, requires_grad=True) for _ in range(size.horizon + 1))
    labels = torch.randint(size.vocab, [size.tokens])

    def run(method):
        loss = method(head, final, guesses, labels)
        for tensor in (head.weight, final, *guesses):
            tensor.grad = None
        return loss

    methods = {"autograd": autograd, "chunked": chunked, "products alone": products}
    methods |= {f"bag of words, tau {tau}": bag_of_words(tau) for tau in (12, 100)}
    memory = {name: peak_bytes(lambda method=method: run(method)) for name, method in methods.items()}
    seconds, losses = dict.fromkeys(methods, float("inf")), {}
    for _ in range(size.repeats):
        for name, method in methods.items():
            began = time.perf_counter()
            losses[name] = run(method)
            seconds[name] = min(seconds[name], time.perf_counter() - began)

    for name in methods:
        print(
            f"{name:22} {seconds[name]:6.2f} s {memory[name] / 1e6:7.0f} MB"
            + (f"   loss {losses[name]:.5f}" if losses[name] else "")
        )
    print(
        f"The chunked pass is {seconds['autograd'] / seconds['chunked']:.2f}x as fast as autograd, in "
        f"1/{memory['autograd'] / memory['chunked']:.1f} of the memory, and takes "
        f"{seconds['chunked'] / seconds['products alone']:.2f}x the time of its products."
    )


if __name__ == "__main__":
    main()
