from collections.abc import Iterable

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel

# An average stands still once a step is under half its last place. At these momenta it does so up to 5% away
# from its parameter.
_GREATEST_MOMENTUM = {torch.bfloat16: 0.92, torch.float16: 0.99}


def ema_update_(averages: Iterable[Tensor], parameters: Iterable[Tensor], momentum: float) -> None:
    """`average.lerp_(parameter, 1 - momentum)` for all of a model's tensors, in one kernel.

    Args:
        averages: the tensors to update in place, such as `teacher.parameters()`. Integers, such as
            BatchNorm's count, are copied. Keep them in float32: a momentum whose steps bfloat16 or float16
            would round away is refused.
        parameters: as many tensors, of the same shapes and on the same devices, in any dtypes.
        momentum: from 0, which copies, to 1, which changes nothing.
    """
    averages, parameters = list(averages), list(parameters)
    if len(averages) != len(parameters):
        raise ValueError(f"averages has {len(averages)} tensors, but parameters has {len(parameters)}")
    if not isinstance(momentum, (float, int)):
        raise TypeError(f"momentum must be a number; got {type(momentum).__name__}")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1; got {momentum}")

    # The checks below take longer than updating small tensors does, and the usual call needs none of them.
    if backends.native_unobserved():
        update = backends.launchers("native", "ema_update").update_alike
        if update(averages, parameters, 1 - momentum, halves=momentum <= _GREATEST_MOMENTUM[torch.bfloat16]):
            return

    # Everything is checked before anything changes.
    kinds: dict[tuple[torch.device, torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for index, (average, parameter) in enumerate(zip(averages, parameters, strict=True)):
        _check_layout(index, average, parameter)
        key = average.device, average.dtype, parameter.dtype
        if (kind := kinds.get(key)) is None:
            _check_dtypes(index, average, parameter, momentum)
        if average.numel():
            own, theirs = kind or kinds.setdefault(key, ([], []))
            own.append(average)
            theirs.append(parameter)
    chosen = [
        backends.choose("ema_update_", own[0], theirs[0]) if own[0].is_floating_point() else "reference"
        for own, theirs in kinds.values()
    ]

    with torch.no_grad():
        for (own, theirs), backend in zip(kinds.values(), chosen, strict=True):
            if backend == "reference":
                reference.ema_update_(own, theirs, momentum)
            else:
                _update(own, theirs, _weight(momentum, own[0].device), backend)


def _weight(momentum: float, device: torch.device) -> Tensor:
    """`1 - momentum` in float32. Outside a graph it stays on the CPU, and a GPU kernel takes it by value."""
    if torch.compiler.is_compiling():
        # Subtracted as a tensor, or torch 2.10 would compile a graph for each momentum.
        return (1 - checks.scalar(momentum, torch.float64, device)).float()
    return checks.scalar(1 - momentum, torch.float32, torch.device("cpu"))


def _check_layout(index: int, average: Tensor, parameter: Tensor) -> None:
    if not isinstance(average, Tensor):
        raise TypeError(f"averages[{index}] must be a tensor; got {type(average).__name__}")
    if not isinstance(parameter, Tensor):
        raise TypeError(f"parameters[{index}] must be a tensor; got {type(parameter).__name__}")
    if average.shape != parameter.shape or average.device != parameter.device:
        first, second = (f"on {x.device} with shape {tuple(x.shape)}" for x in (average, parameter))
        raise ValueError(f"averages[{index}] is {first}, but parameters[{index}] is {second}")
    if not average.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(average.shape, average.stride(), strict=True)
    ):
        raise ValueError(f"averages[{index}] is expanded, so its elements share memory: clone it")


def _check_dtypes(index: int, average: Tensor, parameter: Tensor, momentum: float) -> None:
    if average.is_floating_point() != parameter.is_floating_point() or average.is_complex():
        raise TypeError(f"averages[{index}] is {average.dtype}, and parameters[{index}] is {parameter.dtype}")
    if _GREATEST_MOMENTUM.get(average.dtype, 1) < momentum < 1:
        raise ValueError(
            f"averages[{index}] is {average.dtype}, which would round away the steps of momentum {momentum}: "
            "keep the averages in float32"
        )


# average.lerp_(parameter, weight). Each list has one dtype. A launcher marks the averages as changed.
_update = Kernel(
    "ema_update_(Tensor(a!)[] averages, Tensor[] parameters, Tensor weight, str backend) -> ()",
    "ema_update.update",
    lambda *_: None,
)
