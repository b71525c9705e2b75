"""The device that a name means, and whether bfloat16 pays there. Training and evaluation agree on both."""

import torch

from tilefuse.utils.checks import check_choice


def find_device(name: str | torch.device) -> torch.device:
    """`auto` is a CUDA GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    check_choice("device, on this machine,", str(name), ["auto", "cpu", *(["cuda", *gpus] if gpus else [])])
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


def quick_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()
