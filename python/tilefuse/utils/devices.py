"""Choosing a device by name, and whether bfloat16 is fast on it."""

import torch

from tilefuse.utils import private_apis
from tilefuse.utils.checks import check_choice


def find_device(name: str | torch.device) -> torch.device:
    """`auto` is a CUDA GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    check_choice("device, on this machine,", str(name), ["auto", "cpu", *(["cuda", *gpus] if gpus else [])])
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return private_apis.cpu_has_avx512_bf16()
