"""The vocabulary losses, forward and backward: the chunked pass against its floor, autograd and, on a GPU, Liger.

python benchmarks/loss_pass.py [--tokens 2048 --dim 256 --vocab 32000 --horizon 2]
"""

import argparse
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from megatron_ext.kernels.vocabulary import VocabularyPass
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.planning.bench.measure import best_seconds, floor_of, peak_bytes


def autograd(head, final, guesses, labels):
    """The logits of the final states are computed once, and reused as every depth's target."""
    logits = (final @ head.weight.T).float()
    loss = F.cross_entropy(logits, labels)
    for depth, guess in enumerate(guesses, 1):
        target = logits.detach().roll(-depth, 0).log_softmax(-1)
        ours = (guess @ head.weight.detach().T).float().log_softmax(-1)
        loss = loss + F.kl_div(ours, target, log_target=True, reduction="batchmean")
    return loss


def liger(head, final, guesses, labels):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(final, head.weight, labels)[0]


def chunked(head, final, guesses, labels):
    vocabulary = VocabularyPass(head, triton=final.is_cuda)
    scale = torch.full([len(labels)], 1 / len(labels), device=labels.device)
    _, own = vocabulary.cross_entropy(final, labels, scale)
    for depth, guess in enumerate(guesses, 1):
        vocabulary.divergence(guess, own[torch.arange(len(labels), device=labels.device).roll(-depth)], scale)
    return vocabulary.total()


def bag_of_words(tau, head, final, guesses, labels):
    vocabulary, count = VocabularyPass(head, triton=final.is_cuda), len(labels)
    windows, weights = (
        F.pad(labels, (0, tau - 2)).unfold(0, tau - 1, 1),
        torch.ones(len(head.weight), device=labels.device),
    )
    sizes, scale = torch.full_like(labels, tau - 1), weights.new_full([count], 1 / count / (tau - 1))
    vocabulary.bag_of_words(final, -8 * weights, weights, windows, sizes, scale)
    return vocabulary.total()


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 2048, "dim": 256, "vocab": 32_000, "horizon": 2, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args(words)
    cuda = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if cuda else (torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    head = Embedding(size.vocab, size.dim, TensorGroup()).to(device, dtype)
    torch.nn.init.normal_(head.weight, std=0.02)
    final, *guesses = (
        torch.randn(size.tokens, size.dim, device=device, dtype=dtype, requires_grad=True)
        for _ in range(4 * size.horizon + 1)
    )
    labels = torch.randint(size.vocab, [size.tokens], device=device)

    def run(method, horizon):
        method(head, final, guesses[:horizon], labels).backward()
        for tensor in (head.weight, final, *guesses):
            tensor.grad = None

    both = f"cross-entropy + KL, d = {size.horizon}"
    ours = {"cross-entropy": partial(run, chunked, 0), both: partial(run, chunked, size.horizon)}
    ours |= {f"bag of words, tau {tau}": partial(run, partial(bag_of_words, tau), 0) for tau in (12, 1000)}
    peers = {both: ("autograd", partial(run, autograd, size.horizon))}
    if cuda and find_spec("liger_kernel"):
        peers["cross-entropy"] = "Liger", partial(run, liger, 0)
    elif cuda:
        print("To set Liger beside it, run `pip install liger-kernel`.")
    for name, work in ours.items():
        peer, theirs = peers.get(name, (None, None))
        works = {"ours": work, "floor": floor_of(work)} | ({peer: theirs} if peer else {})
        seconds, memory = best_seconds(works, device, size.repeats), peak_bytes(work, device)
        took = seconds["ours"]
        print(f"{name:28}{1000 * took:8,.1f} ms{memory / 1e6:7,.0f} MB  {took / seconds['floor']:.2f}x its floor")
        if peer:
            more = peak_bytes(theirs, device) / memory
            print(f"  {peer} takes {seconds[peer] / took:.2f}x the time and {more:.1f}x the memory")
    deeper = peak_bytes(partial(run, chunked, 4 * size.horizon), device) - peak_bytes(ours[both], device)
    states = deeper / (3 * size.horizon) / (4 * size.tokens * size.dim)
    print(f"Each further depth holds {states:.2f} more fp32 [tokens, D] states.")


if __name__ == "__main__":
    main()
