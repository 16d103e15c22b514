"""Finds out what a `transformers` model is like, by its config and by trying it on a few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.names import KEYS
from ..config.model import LlamaConfig


def shape_of(model: Any) -> LlamaConfig:
    """Return the Llama that is most like the model. The objectives' own layers take their sizes from it."""
    config, (vocab_size, dim) = model.config.get_text_config(), model.get_output_embeddings().weight.shape
    rope = dict(getattr(config, "rope_scaling", None) or getattr(config, "rope_parameters", None) or {})
    sizes = {ours: getattr(config, theirs, None) for ours, theirs in KEYS.items() if theirs != "rope_theta"}
    sizes["rope_theta"] = rope.pop("rope_theta", None) or vars(config).get("rope_theta")
    sizes = {"heads": 1} | {key: value for key, value in sizes.items() if isinstance(value, int | float)}
    scaled = rope.pop("rope_type", rope.pop("type", None)) == "llama3"
    return LlamaConfig.model_validate(
        sizes | {"vocab_size": vocab_size, "dim": dim, "rope_scaling": rope if scaled else None}
    )


def head_fault(model: Any) -> str | None:
    """Say why the model's logits are not simply its final states times a matrix, as the vocabulary pass needs."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None or not head.weight.is_floating_point():
        return "its output head is not a plain linear layer without a bias"
    if model.config.is_encoder_decoder or model.base_model is model:
        return "it is not a decoder with an output head on top"
    if getattr(model.config, "output_router_logits", False):
        return "its loss has a term for its routers, which would be lost"
    return None


def logits_fault(model: Any) -> str | None:
    """Say what the model does around its head. It is given large logits, on which a soft cap shows."""
    seen: list[Tensor] = []

    def large(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        seen.append(inputs[0])
        return torch.full_like(logits, 64)

    tokens = torch.tensor([[1, 2, 3]], device=model.device)
    with _evaluating(model), model.get_output_embeddings().register_forward_hook(large):
        logits = model(input_ids=tokens, use_cache=False).logits
        final = model.base_model(input_ids=tokens, use_cache=False)[0]
    if not (seen and seen[0].shape == final.shape and torch.allclose(seen[0].to(final), final, rtol=0.02, atol=1e-3)):
        return "it changes its final states before the output head"
    return None if bool((logits == 64).all()) else "it scales or caps its logits"


def keeps_documents_apart(model: Any) -> bool:
    """Say whether `position_ids` that restart stop the model from reading the document before."""
    tokens = torch.tensor([[1, 2, 5, 6], [3, 4, 5, 6]], device=model.device)
    positions = torch.tensor([[0, 1, 0, 1]] * 2, device=model.device)
    with _evaluating(model):
        # One at a time, so that the same arithmetic gives the same bits.
        first, second = (
            model.base_model(input_ids=tokens[[row]], position_ids=positions[[row]], use_cache=False)[0][0, 2:]
            for row in range(2)
        )
    return bool(torch.allclose(first, second, rtol=0, atol=1e-6))


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes, attention = {module: module.training for module in model.modules()}, model.config._attn_implementation
    try:
        if "flash" in attention:  # the model may not be on its GPU yet
            model.config._attn_implementation = "eager"
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.config._attn_implementation = attention
        for module, training in modes.items():
            module.training = training
