"""The chunked pass against autograd."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ext.kernels.vocabulary import VocabularyPass
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup


def head_of(weight):
    head = Embedding(*weight.shape, TensorGroup())
    head.weight = torch.nn.Parameter(weight.clone())
    return head


def divergences(weight, target, guess):
    """By autograd, as trainers do it: logits in the model's precision, then at least fp32."""
    logits = torch.promote_types(weight.dtype, torch.float32)
    p, q = ((states @ weight.detach().T).to(logits).log_softmax(-1) for states in (target.detach(), guess))
    return F.kl_div(q, p, log_target=True, reduction="none").sum(-1)


@given(
    tokens=st.integers(1, 20), vocab=st.integers(2, 30), chunk=st.integers(1, 25), spread=st.sampled_from([0.1, 1, 30])
)
def test_all_three_losses_and_their_gradients_equal_autograd(tokens, vocab, chunk, spread):
    torch.manual_seed(tokens * vocab)
    head = head_of(spread * torch.randn(vocab, 5, dtype=torch.double))
    h, g, a = (torch.randn(tokens, 5, dtype=torch.double, requires_grad=True) for _ in range(3))
    bias, weights = torch.randn(vocab, dtype=torch.double, requires_grad=True), torch.rand(vocab, dtype=torch.double)
    labels, windows, sizes = (
        torch.randint(-1, vocab, [tokens]),
        torch.randint(vocab, [tokens, 6]),
        torch.randint(7, [tokens]),
    )
    scales = torch.rand(3, tokens, dtype=torch.double) * (labels >= 0)
    inputs = (head.weight, h, g, a, bias)

    bags = torch.zeros(tokens, vocab, dtype=torch.double)
    for row in range(tokens):
        bags[row, windows[row, : sizes[row]]] = 1
    naive = [
        F.cross_entropy(h @ head.weight.T, labels.clamp(min=0), reduction="none"),
        divergences(head.weight, h, g),
        F.binary_cross_entropy_with_logits(a @ head.weight.T + bias, bags, weights, reduction="none").sum(-1),
    ]
    expected = (torch.stack(naive) * scales).sum()

    chunked = VocabularyPass(head, chunk, find_top=True)
    _, softmax = chunked.cross_entropy(h, labels, scales[0])
    chunked.divergence(g, softmax, scales[1])
    chunked.bag_of_words(a, bias, weights, windows, sizes, scales[2])
    total = chunked.total()
    torch.testing.assert_close(total, expected, rtol=1e-9, atol=1e-9)
    ours, theirs = torch.autograd.grad(3 * total, inputs), torch.autograd.grad(3 * expected, inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    assert softmax.top.equal((h @ head.weight.T).argmax(-1))


def test_no_tensor_is_larger_than_one_chunk_of_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            sizes.extend([result.untyped_storage().nbytes() // 4] if isinstance(result, torch.Tensor) else [])
            return result

    head, states, scale = head_of(torch.randn(1000, 8)), torch.randn(2048, 8, requires_grad=True), torch.ones(2048)
    windows = torch.randint(1000, [2048 + 99]).unfold(0, 100, 1)
    with Watch():
        chunked = VocabularyPass(head)
        _, softmax = chunked.cross_entropy(states, torch.randint(1000, [2048]), scale)
        chunked.divergence(states + 1, softmax, scale)
        chunked.bag_of_words(states, torch.zeros(1000), torch.ones(1000), windows, torch.full([2048], 100), scale)
        chunked.total().backward()
    assert 256 * 1000 <= max(sizes) <= 256 * 1024 + 1


def test_a_small_kl_in_bf16_is_closer_to_fp64_than_autograd_is(smollm):
    """lse(g) - lse(h) cancels when g is near h, and trained logits are large, so this is the pass's hardest case."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smollm)
    text = "It is a truth universally acknowledged, that a single man in possession of a good fortune must be in want."
    ids = AutoTokenizer.from_pretrained(smollm)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        h, weight = model.model(ids).last_hidden_state[0].bfloat16(), model.lm_head.weight.bfloat16()
    g = (h + 0.025 * torch.randn(h.shape, generator=torch.Generator().manual_seed(0))).bfloat16()

    def by_autograd(dtype):
        guess = g.to(dtype).clone().requires_grad_()
        losses = divergences(weight.to(dtype), h.to(dtype), guess)
        return losses.detach().double(), torch.autograd.grad(losses.sum(), guess)[0].double()

    guess, chunked = g.clone().requires_grad_(), VocabularyPass(head_of(weight))
    _, softmax = chunked.cross_entropy(h, ids[0].roll(-1), torch.zeros(len(h)))
    losses, _ = chunked.divergence(guess, softmax, torch.ones(len(h)))
    ours = losses.double(), torch.autograd.grad(chunked.total(), guess)[0].double()
    exact, autograd = by_autograd(torch.double), by_autograd(torch.bfloat16)

    assert exact[0].mean() == pytest.approx(1e-3, rel=0.7)
    for mine, theirs, truth in zip(ours, autograd, exact, strict=True):
        assert (mine - truth).norm() < min((theirs - truth).norm(), 0.1 * truth.norm())
