"""Settles `auto` in a recipe's `speed` section, and refuses what is asked for but cannot run."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch

from data_pipeline.errors import InputError

from ..model.config import Shape, Speed

# Dense bf16, from NVIDIA's data sheets. The first whose words are all in a device's name applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
ADVICE = {
    ("attention", "flash"): ("flash_attn", "run `pip install flash-attn --no-build-isolation`, or use auto"),
    ("losses", "triton"): ("triton", "run `pip install triton`, or use auto"),
    ("optimizer", "apex"): (
        "amp_C",
        "build github.com/NVIDIA/apex with its CUDA extensions (PyPI's `apex` is another project), or use torch",
    ),
}


def check_backends(speed: Speed, device_type: str, dtype: torch.dtype, installed: bool = True) -> None:
    """Without `installed`, the job's environment may have packages that this one lacks."""
    for (key, name), (module, advice) in ADVICE.items():
        if installed and getattr(speed, key) == name and find_spec(module) is None:
            raise InputError(f"speed.{key}: {name} is not installed; {advice}")
    for key, name in (*ADVICE, ("attention", "varlen")):
        if getattr(speed, key) == name and device_type != "cuda":
            raise InputError(f"speed.{key}: {name} needs a GPU; remove the key")
    if speed.attention in ("flash", "varlen") and dtype != torch.bfloat16:
        raise InputError(f"speed.attention: {speed.attention} needs train.precision=bf16; use auto")


def settled(speed: Speed, device: torch.device, dtype: torch.dtype, models: Sequence[Shape]) -> Speed:
    check_backends(speed, device.type, dtype)
    cuda = device.type == "cuda"
    fused = cuda and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)
    fused = fused and all(model.head_size % 8 == 0 and model.head_size <= 256 for model in models)
    if speed.attention in ("flash", "varlen") and not fused:
        raise InputError(
            f"speed.attention: {speed.attention} needs an Ampere GPU or later, and a head size divisible by 8, "
            "up to 256; use auto"
        )
    automatic = {
        "attention": "sdpa" if not fused else "flash" if find_spec("flash_attn") else "varlen",
        "losses": "triton" if cuda and find_spec("triton") else "torch",
    }
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split()) if cuda else set()
    peak = next((peak for name, peak in PEAK_TFLOPS.items() if set(name.split()) <= words), None)
    chosen = {key: name for key, name in automatic.items() if getattr(speed, key) == "auto"}
    return speed.model_copy(update=chosen | {"peak_tflops": speed.peak_tflops or peak})
