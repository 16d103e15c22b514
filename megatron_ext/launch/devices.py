"""Names this machine's devices as users give and read them."""

import torch

from data_pipeline.errors import InputError


def chosen_devices(names: list[str]) -> list[str]:
    """Check and return the named devices. The default is every GPU, or else the CPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if absent := set(names) - {"cpu", *gpus, *["cuda"] * bool(gpus)}:
        raise InputError(f"--device: there is no {min(absent)}; choose from {', '.join(['cpu', *gpus])}")
    return names or gpus or ["cpu"]


def hardware(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
