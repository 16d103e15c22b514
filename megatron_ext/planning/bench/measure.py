"""Measures time, peak memory and the floor, which is the time of the same matmuls run alone."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Work = Callable[[], object]
MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm")


def best_seconds(works: Mapping[str, Work], device: torch.device, repeats: int) -> dict[str, float]:
    """Return each work's best time after a warm-up. They take turns, so that machine noise affects all alike."""
    seconds = dict.fromkeys(works, float("inf"))
    for turn in range(repeats + 1):
        for name, work in works.items():
            _wait_for(device)
            began = time.perf_counter()
            work()
            _wait_for(device)
            seconds[name] = min(seconds[name], time.perf_counter() - began) if turn else seconds[name]
    return seconds


def peak_bytes(work: Work, device: torch.device) -> int:
    """Return the peak memory of the tensors that `work` allocates, as the allocator reports them."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes into the table
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def floor_of(work: Work) -> Work:
    """Run `work` once, and return a function that replays only its matmuls and attention kernels."""
    with _Recorder() as recorder:
        work()

    @torch.no_grad()
    def replay() -> None:
        for signature, count in recorder.counts.items():
            function, arguments, keywords = recorder.calls[signature]
            for _ in range(count):
                function(*arguments, **keywords)

    return replay


class _Recorder(TorchDispatchMode):
    """Keeps one call of each shape."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self.calls = Counter[Any](), dict[Any, Any]()

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name in MATMULS or "attention" in name or "attn" in name:
            tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
            signature = function, *((each.shape, each.stride(), each.dtype) for each in tensors)
            self.counts[signature] += 1
            if signature not in self.calls:  # copies, since the replay must not write to the work's own tensors
                self.calls[signature] = function, *tree_map_only(Tensor, _copy, (arguments, keywords or {}))
        return function(*arguments, **(keywords or {}))


def _copy(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor.detach()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
