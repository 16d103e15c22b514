"""Resolves `auto` in a recipe's `speed` section, and refuses what is asked for but cannot run."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch

from data_pipeline.errors import InputError

from ..config.model import PerformanceConfig, TransformerConfig
from ..kernels.attention import installed_flash_versions

# Dense bf16, from NVIDIA's data sheets. The first whose words are all in a device's name applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
MODULES = {("losses", "triton"): "triton", ("optimizer", "apex"): "amp_C"}
ADVICE = {
    "flash": "run `pip install --pre flash-attn-4` or `pip install flash-attn --no-build-isolation`, or use auto",
    "flash2": "run `pip install flash-attn --no-build-isolation`, or use auto",
    "flash3": "build the `hopper` folder of github.com/Dao-AILab/flash-attention, or use auto",
    "flash4": "run `pip install --pre flash-attn-4`, or use auto",
    "triton": "run `pip install triton`, or use auto",
    "apex": "build github.com/NVIDIA/apex with its CUDA extensions (PyPI's `apex` is another project), or use torch",
}
# The fastest first, each with the major compute capabilities that we take it on.
FLASH_GPUS = {"flash3": (9,), "flash4": (9, 10), "flash2": (8, 9, 10, 12)}


def check_backends(speed: PerformanceConfig, device_type: str, dtype: torch.dtype, installed: bool = True) -> None:
    """Refuse backends that cannot run. `installed=False` skips the package check, for a job that runs elsewhere."""
    for key in ("attention", "losses", "optimizer"):
        if (name := getattr(speed, key)) in ADVICE and installed and not _is_installed(key, name):
            raise InputError(f"speed.{key}: {name} is not installed; {ADVICE[name]}")
        if name in (*ADVICE, "varlen") and device_type != "cuda":
            raise InputError(f"speed.{key}: {name} needs a GPU; remove the key")
    if speed.attention not in ("auto", "sdpa") and dtype != torch.bfloat16:
        raise InputError(f"speed.attention: {speed.attention} needs train.precision=bf16; use auto")


def check_fp8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(f"train.precision: the {torch.cuda.get_device_name(device)} has no fp8 matmuls; use bf16")


def resolve_backends(
    speed: PerformanceConfig, device: torch.device, dtype: torch.dtype, models: Sequence[TransformerConfig]
) -> PerformanceConfig:
    check_backends(speed, device.type, dtype)
    usable = attention_backends(device, dtype, models)
    wanted = [name for name in usable if speed.attention == "auto" or name.startswith(speed.attention)]
    if not wanted:
        raise InputError(
            f"speed.attention: {speed.attention} does not run on this GPU, or at this head size; "
            f"use auto, or one of {', '.join(usable)}"
        )
    cuda = device.type == "cuda"
    losses = speed.losses if speed.losses != "auto" else "triton" if cuda and find_spec("triton") else "torch"
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split()) if cuda else set()
    peak = next((peak for name, peak in PEAK_TFLOPS.items() if set(name.split()) <= words), None)
    return speed.model_copy(update={"attention": wanted[0], "losses": losses, "peak_tflops": speed.peak_tflops or peak})


def attention_backends(device: torch.device, dtype: torch.dtype, models: Sequence[TransformerConfig]) -> list[str]:
    """List the attention backends that can run these models here, the fastest first."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    sizes = [model.head_size for model in models]
    if major < 8 or dtype != torch.bfloat16 or any(size % 8 or size > 256 for size in sizes):
        return ["sdpa"]
    found = [name for name, majors in FLASH_GPUS.items() if major in majors and name in installed_flash_versions()]
    # FlashAttention 4 is a beta, so we take it only at the head sizes that `make gpu-check` covers.
    return [*(name for name in found if name != "flash4" or set(sizes) <= {64, 128}), "varlen", "sdpa"]


def _is_installed(key: str, name: str) -> bool:
    if key == "attention":
        return any(version.startswith(name) for version in installed_flash_versions())
    return find_spec(MODULES[key, name]) is not None
