"""The cost model that the planner and the rehearsal share: a GPU's constants, and what each operation takes by them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from data_pipeline.errors import InputError, about

from ..config.model import TransformerConfig
from ..config.section import Amount, Positive, Section, Size, parse_section, suggest
from ..config.yaml_files import read_yaml
from ..launch.doctor import check_driver, driver_cuda

TABLES = Path(__file__).with_name("gpus")
DEFAULT_GPU = "h100"
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
ATTENTION_FORWARD = 0.27  # its share of the forward and backward time
ELEMENTWISE_FORWARD = 0.25
LLAMA_8B = TransformerConfig(dim=4096, layers=32, heads=32, kv_heads=8, ffn_dim=14_336)


class Hardware(Section):
    """A GPU's constants. docs/planning.md describes each."""

    name: str
    memory_gb: Positive
    peak_tflops: Positive
    matmul_tflops: dict[Literal["bf16", "fp8", "fp32"], Positive]
    attention_tflops: dict[Literal["flash2", "flash3", "flash4"], Positive]
    layer_elementwise_ms: Amount
    memory_gb_per_second: Positive
    kernel_microseconds: Amount
    gpus_per_node: Size
    pair_gb_per_second: Positive
    node_gb_per_second: Positive
    network_gb_per_second: Positive
    latency_microseconds: Amount

    @property
    def usable_bytes(self) -> float:
        return USABLE * self.memory_gb * 1e9

    def attention_kernel(self, backend: str) -> Literal["flash2", "flash3", "flash4"]:
        """Name the constant for a `speed.attention`. For `auto`, the fastest kernel is taken to be installed."""
        if backend in ("varlen", "sdpa", "flash2") and "flash2" in self.attention_tflops:
            return "flash2"
        named = [kernel for kernel in self.attention_tflops if kernel == backend]
        return max(named or self.attention_tflops, key=self.attention_tflops.__getitem__)

    def matmul_seconds(self, flops: float, precision: Literal["bf16", "fp8", "fp32"]) -> float:
        if precision not in self.matmul_tflops:
            raise InputError(f"train.precision: the table of the {self.name} has no {precision} matmuls; use another")
        return max(flops / self.matmul_tflops[precision] / 1e12, self.kernel_microseconds / 1e6)

    def attention_seconds(self, pairs: float, width: int, backend: str, backward: bool) -> float:
        """Return the time of one pass over `pairs` of a query and a key, in heads that together are `width` wide."""
        both_passes = 12 * pairs * width / self.attention_tflops[self.attention_kernel(backend)] / 1e12
        return both_passes * (1 - ATTENTION_FORWARD if backward else ATTENTION_FORWARD)

    def memory_seconds(self, size: float) -> float:
        """Return the time of a kernel that only moves `size` bytes."""
        return max(size / self.memory_gb_per_second / 1e9, self.kernel_microseconds / 1e6)

    def compiled_layer_seconds(
        self, shape: TransformerConfig, tokens: int, between: int, tp: int, backward: bool
    ) -> float:
        """Return a compiled layer's time outside its matmuls and attention, in proportion to its activations.

        `between` of the `tokens` are this rank's between the tensor-parallel regions.
        """
        share = _activations(shape, tokens, between, tp) / _activations(LLAMA_8B, 8192, 8192, 1)
        return share * self.layer_elementwise_ms / 1e3 * (1 - ELEMENTWISE_FORWARD if backward else ELEMENTWISE_FORWARD)

    def collective_seconds(self, kind: str, size: float, ranks: Sequence[int]) -> float:
        """Return the time of a ring collective over `ranks`, on a tensor of `size` bytes when whole."""
        by_node = Counter(rank // self.gpus_per_node for rank in ranks)
        members = min(by_node.values())
        inside = self.pair_gb_per_second if members == 2 else self.node_gb_per_second
        # Each GPU has one link to the network, and a ring leaves a node through those of all its members there.
        across = (1 if kind == "all_to_all" else members) * self.network_gb_per_second
        bandwidth = inside if len(by_node) == 1 else across if members == 1 else min(inside, across)
        return self.latency_microseconds / 1e6 + wire_bytes(kind, size, len(ranks)) / bandwidth / 1e9

    def with_memory(self, memory_gb: float | None) -> "Hardware":
        return self.model_copy(update={"memory_gb": memory_gb or self.memory_gb})

    def scaled_to(self, peak_tflops: float) -> "Hardware":
        """Return the table of a GPU that is like this one but for its peak."""
        factor = peak_tflops / self.peak_tflops
        keys = "matmul_tflops", "attention_tflops"
        rates = {key: {name: factor * rate for name, rate in getattr(self, key).items()} for key in keys}
        return self.model_copy(update=rates | {"peak_tflops": peak_tflops})


def wire_bytes(kind: str, size: float, ranks: int) -> float:
    """Return what each rank sends in a collective on a tensor of `size` bytes when whole."""
    share = (ranks - 1) / ranks
    return size * {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}.get(kind, 1)


def load_hardware(name: str) -> Hardware:
    """Read a shipped table by its name, or a file."""
    shipped = {file.stem: file for file in sorted(TABLES.glob("*.yaml"))}
    if not (path := shipped.get(name.lower(), Path(name).expanduser())).is_file():
        raise InputError(f"--gpu: {name} is neither a file nor a known GPU; {suggest(name, list(shipped))}")
    with about(f"--gpu {name}"):
        hardware = parse_section(Hardware, read_yaml(path) or {})
        if not hardware.attention_tflops:
            raise InputError("attention_tflops: it is empty; give one kernel's rate")
    return hardware


def local_hardware(gpus_per_node: int | None = None) -> Hardware:
    """Return the shipped table for this machine's GPU, or else the default one, with that GPU's own memory."""
    if not torch.cuda.device_count():
        return load_hardware(DEFAULT_GPU)
    check_driver(driver_cuda(), torch.version.cuda)
    gpu = torch.cuda.get_device_properties(0)
    known = [file.stem for file in TABLES.glob("*.yaml") if file.stem in gpu.name.lower()]
    # An "80 GB" card has 80 GiB, and the tables go by that name.
    hardware = load_hardware(known[0] if known else DEFAULT_GPU).with_memory(round(gpu.total_memory / 2**30 + 0.5))
    return hardware.model_copy(update={"gpus_per_node": gpus_per_node or torch.cuda.device_count()})


def _activations(shape: TransformerConfig, tokens: int, between: int, tp: int) -> float:
    sharded = (shape.heads + 2 * shape.kv_heads) * shape.head_size + 3 * shape.ffn_dim
    return 4 * shape.dim * between + sharded * tokens / tp
