"""The hardware, versions and back ends that a report records."""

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
    """A JSON-serialisable dict. "backends" maps each to None if it can run here, or else to the reason."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    reasons = {name: _why_unavailable(name, bool(gpus)) for name in backends.BACKENDS}
    try:
        from tilefuse.backends.native import runtime

        in_use, available = runtime.instruction_set(), list(runtime.instruction_sets())
    except (ImportError, ValueError) as error:  # not built, or TILEFUSE_ISA names no instruction set
        in_use, available, reasons["native"] = None, [], f"it cannot be loaded: {error}"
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
        "cpu": _search_file(r"model name\s*: (.+)", "/proc/cpuinfo")
        or platform.processor()
        or platform.machine(),
        "logical_cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "instruction_set": in_use,
        "instruction_sets": available,
        "huge_pages": huge_page_mode(),
        "gpus": gpus,
        "backends": reasons,
        "forced_backend": backends.forced(),
    }


def _why_unavailable(backend: str, has_gpu: bool) -> str | None:
    if backends.unavailable(backend, "cpu") is None:
        return None
    return backends.unavailable(backend, "cuda") or (None if has_gpu else "PyTorch sees no CUDA device")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _search_file(pattern: str, path: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
