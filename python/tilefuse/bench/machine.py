"""What a speed depends on: the hardware, the versions and the back ends."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tilefuse
from tilefuse import backends
from tilefuse.bench.allocator import huge_page_mode


def describe_machine() -> dict[str, Any]:
    """Ready for JSON. Under "backends", each has None if it can run here, else the reason why not."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    obstacles = {name: _obstacle(name, bool(gpus)) for name in backends.BACKENDS}
    try:
        from tilefuse.backends.native import runtime

        in_use, available = runtime.instruction_set(), list(runtime.instruction_sets())
    except (ImportError, ValueError) as error:  # not built, or TILEFUSE_ISA names no instruction set
        in_use, available, obstacles["native"] = None, [], f"it cannot be loaded: {error}"
    return {
        "versions": {
            "tilefuse": tilefuse.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "triton": _version("triton"),
            "lightly": _version("lightly"),
        },
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _find(r"model name\s*: (.+)", "/proc/cpuinfo") or platform.processor() or platform.machine(),
        "logical_cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instruction_set": in_use,
        "instruction_sets": available,
        "huge_pages": huge_page_mode(),
        "gpus": gpus,
        "backends": obstacles,
        "forced_backend": backends.forced(),
    }


def _obstacle(backend: str, has_gpu: bool) -> str | None:
    if backends.unavailable(backend, "cpu") is None:
        return None
    return backends.unavailable(backend, "cuda") or (None if has_gpu else "PyTorch sees no CUDA device")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _find(pattern: str, path: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
