"""Watches real code run on the meta device, and records the kernels, traffic and memory that a GPU would have."""

import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # gives the collectives their meta kernels
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..config.model import PerformanceConfig
from ..engine.stage import Stage
from ..model.documents import Packed
from ..model.llama import Layer
from .hardware import Hardware
from .shapes import ShapeCache, tensors_in

MATMULS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # where the left operand is
COLLECTIVES = {
    "all_reduce": ("all_reduce", "all_reduce_", "allreduce_"),
    "all_gather": ("all_gather_into_tensor", "all_gather_into_tensor_out"),
    "reduce_scatter": ("reduce_scatter_tensor",),
    "all_to_all": ("all_to_all_single",),
    "broadcast": ("broadcast_",),
    "send": ("send",),
    "recv": ("recv_",),
}
KINDS = {operator: kind for kind, operators in COLLECTIVES.items() for operator in operators}
PRECISIONS: dict[int, Any] = {1: "fp8", 2: "bf16", 4: "fp32", 8: "fp32"}
# These move only as much as they write, or as the values that they are given.
READS_PART = ("embedding", "gather", "index", "index_select")
WRITES_PART = ("scatter_", "index_put_", "index_add_")
FREE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "lift_fresh")


@dataclass(frozen=True)
class Compute:
    part: str
    seconds: float
    micro_batch: int | None = None  # of attention, whose seconds are those for one document a row


@dataclass(eq=False)
class Collective:
    """Describes a collective. In a list of events, it marks the start."""

    kind: str
    ranks: tuple[int, ...]
    bytes: int  # of the whole tensor
    dtype: str
    seconds: float
    compute_beside: float = 0  # the seconds of compute between its start and its wait


@dataclass(frozen=True)
class Wait:
    collective: Collective


Event = Compute | Collective | Wait


class Recorder(TorchDispatchMode):
    """Estimates each operator's time from the hardware's constants. Whatever the host reads from the device is zero."""

    def __init__(self, hardware: Hardware, speed: PerformanceConfig, ranks_of: Callable[[Any], Sequence[int]]) -> None:
        """Start an empty trace. `ranks_of` gives a process group's members by its name."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.hardware, self.speed, self.ranks_of = hardware, speed, ranks_of
        self.events: list[Event] = []
        self.part = "elementwise"  # under which kernels that only move memory are booked
        self.peak = 0
        self.resizable: list[Any] = []  # storages whose size changes, which no operator shows
        self._sizes: dict[int, int] = {}
        self._live = 0
        self._stage: Stage | None = None
        self._started: dict[int, list[Collective]] = defaultdict(list)  # by the storage that is waited for
        self._exchanges: list[Collective] = []  # sends and receives, which are waited for together
        self._shapes = ShapeCache()
        self._in_layer = False
        self._layer_edges: list[int] = []  # autograd's node numbers at which each compiled layer starts and stops

    @property
    def live(self) -> int:
        return self._live + sum(storage.nbytes() for storage in self.resizable)

    def watch(self, stage: Stage) -> None:
        """Follow this stage's documents and layers. Call it before the engine adds hooks of its own."""
        self._stage = stage
        modules = [module for unit in stage.units() for module in unit.module.modules()]
        for layer in modules if self.speed.compile else ():
            if isinstance(layer, Layer):
                layer.forward = partial(self._as_if_compiled, layer, layer.forward)  # type: ignore[method-assign]

    def track_resizing(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._live -= self._sizes[id(storage)]
            self._sizes[id(storage)] = 0
            self.resizable.append(storage)

    def finish(self) -> list[Event]:
        """Return the events since the last call."""
        self._end_exchanges()
        events, self.events = self.events, []
        clock, started = 0.0, {}
        for event in events:
            if isinstance(event, Compute):
                clock += event.seconds
            elif isinstance(event, Collective):
                started[event] = clock
            else:
                event.collective.compute_beside = clock - started[event.collective]
        return events

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper, such as fp8's, first turns the call into plain operators
        name, keywords = operator.overloadpacket.__name__, keywords or {}
        inputs = tensors_in([*arguments, *keywords.values()])
        on_device = any(each.is_meta for each in inputs)
        if on_device and operator.namespace == "c10d":
            return self._blocking_collective(operator, arguments, inputs[0])
        if on_device and name == "_local_scalar_dense":
            return torch.zeros((), dtype=inputs[0].dtype).item()
        if on_device and name == "_to_copy" and keywords.get("device") == torch.device("cpu"):
            return torch.zeros(inputs[0].shape, dtype=keywords.get("dtype") or inputs[0].dtype)
        if on_device and (name == "wait_tensor" or operator is torch.ops.aten.addmm.dtype_out):
            result = keywords.get("out", inputs[0])  # their meta kernels make a copy, or are missing in torch 2.11
        else:
            result = self._shapes(operator, arguments, keywords) if on_device else operator(*arguments, **keywords)
        outputs = [each for each in tensors_in([result]) if each.is_meta]
        known = {id(each.untyped_storage()) for each in inputs}
        for tensor in outputs:
            if id(tensor.untyped_storage()) not in known:
                self._allocated(tensor.untyped_storage())
        if operator.namespace == "_c10d_functional":
            self._functional_collective(name, arguments, [*inputs, *outputs])
        elif (on_device or outputs) and not operator.is_view and name not in FREE:
            self._kernel(name, arguments, inputs, outputs)
        return result

    def _kernel(self, name: str, arguments: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in MATMULS:
            left, right = arguments[MATMULS[name] : MATMULS[name] + 2]
            flops = 2 * left.numel() * right.shape[-1]
            self._compute(
                "optimizer" if self.part == "optimizer" else "matmuls",
                self.hardware.matmul_seconds(flops, PRECISIONS[left.element_size()]),
            )
        elif name in ("_flash_attention_forward", "_flash_attention_backward"):
            self._attention(inputs, backward=name.endswith("backward"))
        elif not self._is_fused():
            self._compute(self.part, self.hardware.memory_seconds(_bytes_moved(name, inputs, outputs)))

    def _attention(self, inputs: list[Tensor], backward: bool) -> None:
        assert self._stage is not None
        tokens, heads, head_size = inputs[0].shape
        pairs, backend = tokens * self._stage.spec.seq_len / 2, self.speed.attention
        offsets = next(each for each in inputs if each.dtype == torch.int32).untyped_storage()
        micro_batch = next(
            number
            for number, both in enumerate(self._stage.documents)
            if any(isinstance(each, Packed) and each.offsets.untyped_storage() is offsets for each in both)
        )
        seconds = self.hardware.attention_seconds(pairs, heads * head_size, backend, backward)
        self._compute("attention", seconds, micro_batch)

    def _as_if_compiled(self, layer: Layer, forward: Callable[..., Tensor], hidden: Tensor, context: Any) -> Tensor:
        """Run a layer eagerly, with one constant in place of the kernels that the compiler would fuse."""
        sizes = len(context.cos), hidden.shape[:-1].numel(), layer.mlp.group.size
        ahead, back = (self.hardware.compiled_layer_seconds(layer.config, *sizes, each) for each in (False, True))
        if layer.mlp.recompute:  # the backward kernel also writes SwiGLU's output
            back += self.hardware.memory_seconds(sizes[0] * layer.config.ffn_dim / sizes[2] * hidden.element_size())
        first, self._in_layer = torch._C._autograd._get_sequence_nr(), True
        output = forward(hidden, context)
        self._in_layer = False
        self._compute("elementwise", ahead)
        if output.requires_grad:
            self._layer_edges += first, torch._C._autograd._get_sequence_nr()
            output.register_hook(lambda _: self._compute("elementwise", back + ahead * layer.recompute))
        return output

    def _is_fused(self) -> bool:
        if self._in_layer or (node := torch._C._current_autograd_node()) is None:
            return self._in_layer
        # The nodes that hand over a weight's gradient are numbered after all the layers, so accumulation is counted.
        return bisect_right(self._layer_edges, node._sequence_nr()) % 2 == 1

    def _compute(self, part: str, seconds: float, micro_batch: int | None = None) -> None:
        self._end_exchanges()
        self.events.append(Compute(part, seconds, micro_batch))

    def _functional_collective(self, name: str, arguments: Any, tensors: list[Tensor]) -> None:
        awaited = self._started[id(tensors[-1].untyped_storage())]
        if name == "wait_tensor":
            self._end_exchanges()
            self.events += map(Wait, awaited)
            awaited.clear()
        else:
            awaited.append(self._start(KINDS[name], self.ranks_of(arguments[-1]), max(tensors, key=Tensor.numel)))

    def _blocking_collective(self, operator: Any, arguments: Any, tensor: Tensor) -> Any:
        kind = KINDS[operator.overloadpacket.__name__]
        ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(arguments[1]))
        if kind in ("send", "recv"):
            self._exchanges.append(self._start(kind, sorted([dist.get_rank(), ranks[arguments[2]]]), tensor))
        elif len(ranks) > 1:
            self.events.append(Wait(self._start(kind, ranks, tensor)))
        result = operator(*tree_map_only(Tensor, lambda _: torch.zeros(1), arguments))
        return (arguments[0], result[1]) if isinstance(result, tuple) else result

    def _start(self, kind: str, ranks: Sequence[int], whole: Tensor) -> Collective:
        if kind not in ("send", "recv"):
            self._end_exchanges()
        seconds = self.hardware.collective_seconds(kind, whole.nbytes, ranks)
        collective = Collective(kind, tuple(ranks), whole.nbytes, str(whole.dtype).removeprefix("torch."), seconds)
        self.events.append(collective)
        return collective

    def _end_exchanges(self) -> None:
        self.events += map(Wait, self._exchanges)
        self._exchanges = []

    def _allocated(self, storage: Any) -> None:
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self._live += storage.nbytes()
            weakref.finalize(storage, self._freed, id(storage))
            self.peak = max(self.peak, self.live)

    def _freed(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    def size(tensors: Iterable[Tensor]) -> int:
        return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)

    if name in READS_PART:
        return 2 * size(outputs)
    if name in WRITES_PART:
        return 3 * size(inputs[1:])
    if name in ("copy_", "zero_", "fill_", "zeros_like", "new_zeros"):
        return size(inputs[1:]) + size(outputs)
    if name == "_fused_adamw_":  # it writes back all but the gradients
        return size(inputs) * 7 // 4
    if name == "_foreach_mul_":
        return 2 * size(inputs)
    return size(inputs) + size(outputs)
