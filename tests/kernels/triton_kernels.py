"""Run by test_speed.py: the vocabulary pass on Triton's interpreter against PyTorch, or its kernels built for sm_90."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_ext.kernels import triton_rowwise
from megatron_ext.kernels.vocabulary import VocabularyPass
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup


def three_losses(vocab, spread, dtype, use_triton):
    torch.manual_seed(0)
    head = Embedding(vocab, 8, TensorGroup()).to(dtype)
    torch.nn.init.normal_(head.weight, std=spread)
    h, g, a = (torch.randn(5, 8, dtype=dtype, requires_grad=True) for _ in range(3))
    bias, scale = (torch.randn(vocab) - 8).requires_grad_(), torch.rand(5)
    chunked = VocabularyPass(head, chunk=3, triton=use_triton)
    entropies, softmax = chunked.cross_entropy(h, torch.tensor([0, vocab - 1, 1, 2, 2]), scale)
    divergences, _ = chunked.divergence(g, softmax, scale)
    bags = chunked.bag_of_words(a, bias, torch.rand(vocab), torch.randint(vocab, [5, 4]), torch.arange(5), scale)
    return entropies, divergences, bags, *torch.autograd.grad(chunked.total(), (head.weight, h, g, a, bias))


def interpret():
    for vocab, spread, dtype in ((7, 30, torch.float32), (4099, 0.3, torch.float32), (8192, 1, torch.bfloat16)):
        for ours, theirs in zip(*(three_losses(vocab, spread, dtype, on) for on in (True, False)), strict=True):
            assert (ours - theirs).abs().max() <= (1e-5 if dtype == torch.float32 else 2**-6) * theirs.abs().max()


def build():
    for kernel in (triton_rowwise.exponentiate_kernel, triton_rowwise.logistic_kernel):
        for out in ("*fp32", "*bf16"):
            types = {"out": out, "BLOCK": "constexpr", **dict.fromkeys(("width", "logits_stride", "out_stride"), "i32")}
            signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": triton_rowwise.BLOCK})
            built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": triton_rowwise.WARPS})
            assert "sm_90" in built.asm["ptx"] and built.asm["cubin"]


if __name__ == "__main__":
    {"interpret": interpret, "compile": build}[sys.argv[1]]()
