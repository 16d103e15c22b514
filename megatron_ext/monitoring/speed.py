"""Measures each step's throughput, MFU and peak memory, and runs the profiler."""

import resource
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..config.model import PerformanceConfig
from ..parallel.mesh import Mesh


class SpeedMonitor:
    def __init__(
        self, speed: PerformanceConfig, mesh: Mesh, step_tokens: int, token_flops: float, traces: Path
    ) -> None:
        self.speed, self.mesh, self.traces = speed, mesh, traces
        self.step_tokens, self.token_flops = step_tokens, token_flops
        self._began = 0.0
        self._profile: Any = None

    def start(self, step: int) -> None:
        """Start the clock. The first replica's ranks also trace each of `speed.profile_steps`."""
        self._began = time.perf_counter()
        if step in self.speed.profile_steps and self.mesh.data.rank == 0:
            self._profile = torch.profiler.profile(record_shapes=True).__enter__()

    def stop(self, step: int) -> dict[str, float]:
        """Return the step's speed figures. Every rank must call this."""
        rate = self.step_tokens / (time.perf_counter() - self._began)
        if self._profile is not None:
            self._profile.stop()
            self.traces.mkdir(exist_ok=True)
            self._profile.export_chrome_trace(str(self.traces / f"step-{step}-rank-{dist.get_rank()}.json"))
            self._profile = None
        tflops = rate * self.token_flops / dist.get_world_size() / 1e12
        figures = {"tokens_per_second": rate, "speed/tflops": tflops, "speed/peak_memory_gb": self._peak_bytes() / 1e9}
        return figures | ({"speed/mfu": tflops / self.speed.peak_tflops} if self.speed.peak_tflops else {})

    def _peak_bytes(self) -> int:
        """Return the peak over all ranks: of GPU tensors since the last step, or of a whole CPU process so far."""
        device = self.mesh.device
        if device.type == "cuda":
            peak = torch.tensor(torch.cuda.max_memory_allocated(device), device=device)
            torch.cuda.reset_peak_memory_stats(device)
        else:
            peak = torch.tensor(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return int(self.mesh.world.reduce_(peak, "max"))
