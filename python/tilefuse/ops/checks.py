"""Checks of arguments. Every error names the argument."""

import functools
import math
import numbers

import torch
from torch import Tensor
from torch.nn import Parameter

from tilefuse import backends
from tilefuse.utils import private_apis
from tilefuse.utils.distributed import is_dtensor

REDUCTIONS = ("mean", "sum", "none")
PLAIN_TYPES = (Tensor, Parameter)
_FLOATS = (*backends.KERNEL_DTYPES, torch.float64)
_TEMPERATURE_RANGE = 1e-30, 1e30  # their reciprocals and multiples still fit in float32


class Arguments:
    """Checks one call's tensors against each other: one device, and one size for each named dimension."""

    __slots__ = ("_device", "_first", "sizes")

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes
        self._first = ""
        self._device: torch.device | None = None

    def tensor(self, name: str, value: Tensor, *dimensions: str | int) -> None:
        """Checks the shape. A dimension is a size, or a name that is bound where it first appears."""
        self._check(name, value, dimensions)

    def floats(self, name: str, value: Tensor, *dimensions: str | int) -> None:
        self._check(name, value, dimensions)
        if value.dtype not in _FLOATS:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {value.dtype}")

    def optional_floats(self, name: str, value: Tensor | None, *dimensions: str | int) -> None:
        if value is not None:
            self.floats(name, value, *dimensions)

    def indices(self, name: str, value: Tensor, *dimensions: str | int) -> None:
        self._check(name, value, dimensions)
        if value.dtype != torch.int64:
            raise TypeError(f"{name} must be int64; got {value.dtype}")

    def _check(self, name: str, value: Tensor, dimensions: tuple[str | int, ...]) -> None:
        if type(value) not in PLAIN_TYPES:
            local_tensor(name, value)
        shape, sizes, index = value.shape, self.sizes, 0
        fits = len(shape) == len(dimensions)
        for dimension in dimensions if fits else ():
            size = shape[index]
            index += 1  # noqa: SIM113 (enumerate and zip cost more)
            if size != (sizes.setdefault(dimension, size) if type(dimension) is str else dimension):
                fits = False
                break
        if not fits:
            wanted = ", ".join(f"{d}={sizes[d]}" if d in sizes else str(d) for d in dimensions)
            raise ValueError(f"{name} must have shape ({wanted}); got {tuple(shape)}")
        if not self._first:
            self._first, self._device = name, value.device
        elif value.device != self._device:
            raise ValueError(f"{name} is on {value.device}, but {self._first} is on {self._device}")


def local_tensor(name: str, value: object) -> None:
    """Checks that `value` is a tensor, and no DTensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor, which this op does not take: pass its full_tensor(), "
            "or its to_local() if each rank has its own samples"
        )


def patch_count(images: Tensor, patch_size: int, source: str) -> int:
    """The number of patches in an image. `source` names the argument that gave their size."""
    height, width = images.shape[2:]
    if patch_size < 1 or height % patch_size or width % patch_size:
        raise ValueError(f"images of {height}×{width} do not divide into patches of {patch_size} ({source})")
    return (height // patch_size) * (width // patch_size)


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raises `error` unless all of `condition` is true.

    On a GPU or while tracing it is an asynchronous assertion instead, so the host does not wait.
    """
    if backends.transforms_active():
        return  # under vmap a condition has no single value
    if (
        torch.compiler.is_compiling()
        or condition.is_cuda
        or condition.is_meta
        or type(condition) is not Tensor
    ):
        private_apis.assert_async(condition.all() if condition.ndim else condition, message)
    elif not condition.all():
        raise error(message)


def zeros_and_ones(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        require((mask == 0) | (mask == 1), ValueError, f"{name} must hold only 0 and 1")


def keep_in_range(keep: Tensor, length: int) -> None:
    """Only the references need this: the kernels check each index as they read it."""
    require((keep >= 0) & (keep < length), IndexError, "keep holds an index outside the sequence")


def temperature(
    value: float | Tensor, like: Tensor, name: str = "temperature", kernel_asserts: bool = False
) -> Tensor:
    """Checks that a temperature is positive and finite, and returns it as a scalar tensor, float32 or wider.

    A tensor moves to the device of `like`. A number stays on the CPU, and GPU kernels take it by value.
    With `kernel_asserts`, a GPU tensor's value is not checked here, because the kernel checks it.
    """
    if isinstance(value, Tensor):
        _check_one_number(name, value, like)
        readable = type(value) in PLAIN_TYPES and value.is_cpu and backends.can_skip_dispatcher()
        if not (0 < value.item() < math.inf if readable else kernel_asserts and not value.is_cpu):
            require((value > 0) & (value < math.inf), ValueError, f"{name} must be positive and finite")
    elif not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or a tensor; got {type(value).__name__}")
    elif not _TEMPERATURE_RANGE[0] <= value <= _TEMPERATURE_RANGE[1]:
        raise ValueError(f"{name} must be positive and finite, from 1e-30 to 1e30; got {value}")
    return _as_scalar(value, like)


def number(value: float | Tensor, like: Tensor, name: str) -> Tensor:
    """As `temperature`, for a scalar of any sign. A tensor's value is not checked: a NaN reaches the loss."""
    if isinstance(value, Tensor):
        _check_one_number(name, value, like)
    elif not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or a tensor; got {type(value).__name__}")
    elif not -_TEMPERATURE_RANGE[1] <= value <= _TEMPERATURE_RANGE[1]:
        raise ValueError(f"{name} must be from -1e30 to 1e30; got {value}")
    return _as_scalar(value, like)


def _check_one_number(name: str, value: Tensor, like: Tensor) -> None:
    if type(value) not in PLAIN_TYPES:
        local_tensor(name, value)
    if value.numel() != 1 or not value.is_floating_point():
        raise ValueError(f"{name} must be one floating-point number; got {value.dtype} {tuple(value.shape)}")
    if value.device not in (like.device, torch.device("cpu")):
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {like.device}")


def _as_scalar(value: float | Tensor, like: Tensor) -> Tensor:
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if isinstance(value, Tensor):
        return (value.reshape(()) if value.ndim else value).to(like.device, dtype, non_blocking=like.is_cuda)
    if backends.can_skip_dispatcher():
        return _cached_scalar(float(value), dtype)
    return scalar(value, dtype, like.device if torch.compiler.is_compiling() else torch.device("cpu"))


@functools.lru_cache(maxsize=32)
def _cached_scalar(value: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # a later call may save it for its backward pass
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A scalar tensor that is filled on the device, with no host-to-device copy."""
    if torch.compiler.is_compiling():
        # Multiplying keeps `value` an input of the graph, so a schedule does not cause recompilation.
        return torch.ones((), dtype=dtype, device=device) * value
    return torch.scalar_tensor(value, dtype=dtype, device=device)
