"""How fast a run goes: the speed figures of each step, and the profiler."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from ..model.config import Speed
from ..parallel.mesh import Mesh


class Gauges:
    def __init__(self, speed: Speed, mesh: Mesh, step_tokens: int, token_flops: float, run_dir: Path) -> None:
        self.speed, self.mesh, self.run_dir = speed, mesh, run_dir
        self.step_tokens, self.token_flops = step_tokens, token_flops
        self.seconds = 0.0

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """The first replica's ranks trace each of `speed.profile_steps` into a file of its own."""
        began = time.perf_counter()
        if step in self.speed.profile_steps and self.mesh.data.rank == 0:
            with torch.profiler.profile(record_shapes=True) as profile:
                yield
            (self.run_dir / "profile").mkdir(exist_ok=True)
            profile.export_chrome_trace(str(self.run_dir / "profile" / f"step-{step}-rank-{dist.get_rank()}.json"))
        else:
            yield
        self.seconds = time.perf_counter() - began

    def figures(self) -> dict[str, float]:
        """Of the last step. Every rank must call this."""
        rate = self.step_tokens / self.seconds
        tflops = rate * self.token_flops / dist.get_world_size() / 1e12
        figures = {"tokens_per_second": rate, "speed/tflops": tflops, "speed/peak_memory_gb": self._peak_bytes() / 1e9}
        return figures | ({"speed/mfu": tflops / self.speed.peak_tflops} if self.speed.peak_tflops else {})

    def _peak_bytes(self) -> int:
        """On the fullest rank: of tensors on a GPU since the step before, or of a whole CPU process so far."""
        device = self.mesh.device
        if device.type == "cuda":
            peak = torch.tensor(torch.cuda.max_memory_allocated(device), device=device)
            torch.cuda.reset_peak_memory_stats(device)
        else:
            peak = torch.tensor(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        if dist.get_world_size() > 1:
            dist.all_reduce(peak, dist.ReduceOp.MAX)
        return int(peak)
