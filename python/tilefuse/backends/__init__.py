"""Which back end runs a call."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from tilefuse.backends.tuning.plain import plain_is_faster
from tilefuse.utils.private_apis import can_skip_dispatcher, transforms_active

BACKENDS = ("reference", "native", "triton", "cuda")
KERNEL_DTYPES: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)

_PACKAGES = {
    "native": "tilefuse.backends.native",
    "triton": "tilefuse.kernels",
    "cuda": "tilefuse.backends.cuda",
}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_NATIVE_KERNELS = importlib.util.find_spec("tilefuse._C") is not None
_HAS_CUDA_KERNELS = importlib.util.find_spec("tilefuse._cuda") is not None
_TRITON_DEVICES = ("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


class _Forced(threading.local):
    # Not a ContextVar: torch.compile can read and guard on a thread-local's attribute.
    def __init__(self) -> None:
        name = os.environ.get("TILEFUSE_BACKEND")
        self.name = _checked(name, "TILEFUSE_BACKEND") if name else None


_forced = _Forced()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """A context manager that runs this thread's calls, and their backward passes, on one back end.

    A call that the back end cannot run raises RuntimeError; only views fall back to the reference. The
    environment variable TILEFUSE_BACKEND does the same for a whole process.

    Args:
        name: one of

            - "native": threaded C++, the default for CPU tensors;
            - "cuda": CUDA C++, the default for a small `dual_stream` on CUDA tensors, if it was built;
            - "triton": the default for other calls on CUDA tensors, if Triton is installed;
            - "reference": plain PyTorch, the default for float64, other devices, empty tensors,
              `torch.func` transforms and forward-mode AD. It has derivatives of any order.

    Example:
        >>> import torch, tilefuse
        >>> a, b = torch.randn(2, 8, 16)
        >>> with tilefuse.backend("reference"):
        ...     expected = tilefuse.nt_xent(a, b)
        >>> torch.allclose(tilefuse.nt_xent(a, b), expected)
        True
    """
    previous, _forced.name = _forced.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _forced.name = previous


def forced() -> str | None:
    """The back end that `backend` or TILEFUSE_BACKEND names, if any."""
    return _forced.name


def unavailable(name: str, device_type: str) -> str | None:
    """Why back end `name` cannot run on this type of device, or None if it can."""
    if name == "native" and device_type != "cpu":
        return f"it runs on the CPU, and the tensors are on {device_type}"
    if name == "native" and not _HAS_NATIVE_KERNELS:
        return "its C++ part is not built: install tilefuse with pip, or run `make test` in its checkout"
    if name == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if name == "triton" and device_type not in _TRITON_DEVICES:
        return f"it needs CUDA tensors (or TRITON_INTERPRET=1), and the tensors are on {device_type}"
    if name == "cuda" and not _HAS_CUDA_KERNELS:
        return "tilefuse was built without a CUDA compiler"
    if name == "cuda" and device_type != "cuda":
        return f"it needs CUDA tensors, and the tensors are on {device_type}"
    return None


def can_launch_native() -> bool:
    """Whether a call on CPU tensors would go to the native back end, and may skip the dispatcher."""
    return _forced.name in (None, "native") and _HAS_NATIVE_KERNELS and can_skip_dispatcher()


def choose(
    op: str,
    first: Tensor,
    *others: Tensor | None,
    no_cuda: str | None = "it has no such kernel",
    form: str = "",
    across_ranks: bool = False,
) -> str:
    """The back end for a call of `op` on these floating-point tensors, which share a device.

    Args:
        no_cuda: why the CUDA C++ back end cannot take this call, or None if it can.
        form: a suffix of `op` for variants that `tilefuse tune` times separately, such as " symmetric".
        across_ranks: the call gathers rows from other ranks. The reference's memory is then unknown, so it
            is not chosen even where it was timed faster.
    """
    name = _forced.name
    if name == "reference":
        return name
    reason, has_empty = None, False
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.dtype not in KERNEL_DTYPES:
            reason = f"it has no {tensor.dtype} kernels"
        elif tensor.numel() == 0:
            has_empty = True
    if transforms_active():
        reason = "it supports neither torch.func transforms nor forward-mode differentiation"
    device_type = "cpu" if first.is_cpu else "cuda" if first.is_cuda else first.device.type
    if name is not None:
        reason = reason or unavailable(name, device_type) or (no_cuda if name == "cuda" else None)
        if reason:
            raise RuntimeError(f"the {name!r} back end is forced but cannot run {op}: {reason}")
    elif reason:
        return "reference"
    elif device_type == "cpu":
        if not _HAS_NATIVE_KERNELS:  # a broken installation: falling back would hide it
            raise RuntimeError(f"tilefuse cannot run {op} on the CPU: {unavailable('native', 'cpu')}")
        name = "native"
    elif no_cuda is None and not unavailable("cuda", device_type):
        name = "cuda"
    elif not unavailable("triton", device_type):
        name = "triton"
    else:
        return "reference"
    may_use_reference = name != "native" and _forced.name is None and not across_ranks and not has_empty
    if may_use_reference and not torch.compiler.is_compiling() and plain_is_faster(op + form, first, others):
        return "reference"
    return "reference" if has_empty else name  # kernels never see an empty tensor


@functools.cache
def launchers(name: str, op: str) -> ModuleType:
    """The module that launches `op` on back end `name`, imported on first use."""
    return importlib.import_module(f"{_PACKAGES[name]}.{op}")
