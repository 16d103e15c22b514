"""Runs a real stage on the meta device, and counts the bytes that its tensors would hold."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..model.batch import Batch
from ..objectives.tally import Tally
from ..training.stage import Round, Stage


@dataclass(frozen=True)
class Trace:
    """Bytes, for one micro-batch."""

    kept: int  # between its forward and its backward pass
    peak: int


def trace(stage: Stage, rows: int, seq_len: int, dtype: torch.dtype, teacher_dim: int) -> Trace:
    """Of the rank's last stage, which is not the pipeline's first. Weights and their summed gradients do not count."""
    number = stage.route.ours[-1]
    stage.expected = {number: deque([(_fused_attention, _fused_attention)])}
    for parameter in stage.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    packed = torch.empty(rows, 3, seq_len, dtype=torch.int32, device="meta")
    if stage.last:
        stage.round = Round(1, dict.fromkeys(stage.objectives.counts(Batch.unpack(packed)), 1.0), Tally())

    def arriving(width: int) -> Tensor:
        return stage.model.layer_group.our_tokens(torch.empty(rows, seq_len, width, dtype=dtype, device="meta"))

    hidden = arriving(stage.config.dim).requires_grad_(any(each.requires_grad for each in stage.model.parameters()))
    carried = arriving(teacher_dim) if stage.teacher else packed.new_empty(rows, seq_len, teacher_dim, dtype=dtype)
    with _Counter() as counter:
        outputs = stage((hidden, packed, *[carried.view(torch.uint8)] * bool(teacher_dim)), number)
        kept, output = counter.live, outputs if stage.last else outputs[0]
        if output.requires_grad:
            output.backward(torch.empty_like(output))
    return Trace(kept, counter.peak)


def _fused_attention(queries: Tensor, keys: Tensor, values: Tensor, _: nn.Module) -> Tensor:
    """Left to choose on the meta device, PyTorch would take the kernel that stores all the scores."""
    heads = [each.transpose(0, 1)[None] for each in (queries, keys, values)]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads, is_causal=True)[0][0].transpose(0, 1)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.aten.addmm.dtype_out:  # torch 2.11 cannot do this one on the meta device
            return keywords["out"]
        result = function(*arguments, **(keywords or {}))
        known = {id(each.untyped_storage()) for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and id(storage := tensor.untyped_storage()) not in known:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
