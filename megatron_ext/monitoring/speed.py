"""Measures each step's throughput, MFU, peak memory and slowest rank, and runs the profiler."""

import resource
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..config.model import PerformanceConfig
from ..parallel.mesh import Mesh
from ..runs.events import this_node


class SpeedMonitor:
    def __init__(
        self, stage: nn.Module, speed: PerformanceConfig, mesh: Mesh, step_tokens: int, token_flops: float, traces: Path
    ) -> None:
        """Every rank must call this."""
        self.speed, self.mesh, self.traces = speed, mesh, traces
        self.step_tokens, self.token_flops = step_tokens, token_flops
        self._began, self._nodes = 0.0, [""] * mesh.world.size
        self._profile: Any = None
        self._marks: list[Any] = []  # when each forward pass began and ended
        dist.all_gather_object(self._nodes, this_node())
        stage.register_forward_pre_hook(self._mark)
        stage.register_forward_hook(self._mark)

    def start(self, step: int) -> None:
        """Start the clock. The first replica's ranks also trace each of `speed.profile_steps`."""
        self._began, self._marks = time.perf_counter(), []
        if step in self.speed.profile_steps and self.mesh.data.rank == 0:
            self._profile = torch.profiler.profile(record_shapes=True).__enter__()

    def stop(self, step: int, data_wait: float) -> dict[str, Any]:
        """Return the step's speed figures. Every rank must call this."""
        rate = self.step_tokens / (time.perf_counter() - self._began)
        if self._profile is not None:
            self._profile.stop()
            self.traces.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(self.traces / f"step-{step}-rank-{dist.get_rank()}.json"))
            self._profile = None
        tflops = rate * self.token_flops / dist.get_world_size() / 1e12
        ours = self._peak_bytes(), self._forward_seconds(), data_wait
        table = torch.zeros(self.mesh.world.size, len(ours), dtype=torch.double, device=self.mesh.device)
        table[self.mesh.world.rank] = table.new_tensor(ours)
        peaks, forwards, waits = self.mesh.world.reduce_(table).cpu().T
        # Whole steps take all ranks equally long, since each waits for the slowest. Forward passes do not.
        by_stage = forwards.view(self.mesh.data.size, self.mesh.pipeline.ranks, -1)
        ratios = (by_stage / by_stage.transpose(0, 1).flatten(1).median(1).values[:, None]).flatten()
        figures = {
            "tflops": tflops,
            "peak_memory_gb": float(peaks.max()) / 1e9,
            "time": round(time.time(), 3),
            "ranks": self.mesh.world.size,
            "data_wait_seconds": round(float(waits.max()), 4),
            "slowest_rank": (slowest := int(ratios.argmax())),
            "slowest_host": self._nodes[slowest],
            "slowest_ratio": round(float(ratios[slowest]), 3),
        } | ({"mfu": tflops / self.speed.peak_tflops} if self.speed.peak_tflops else {})
        return {"tokens_per_second": rate} | {f"speed/{key}": value for key, value in figures.items()}

    def _mark(self, *_: Any) -> None:
        if self.mesh.device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def _forward_seconds(self) -> float:
        passes = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self.mesh.device.type == "cuda":
            self._marks[-1].synchronize()
            return sum(began.elapsed_time(ended) for began, ended in passes) / 1000
        return sum(ended - began for began, ended in passes)

    def _peak_bytes(self) -> int:
        """Return this rank's peak: of GPU tensors since the last step, or of a whole CPU process so far."""
        if (device := self.mesh.device).type != "cuda":
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
