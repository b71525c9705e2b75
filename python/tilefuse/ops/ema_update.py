from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel
from tilefuse.utils.distributed import is_dtensor

# An average stops moving once its step is below half a ulp. At these momenta that happens up to 5% away from
# its parameter.
_MAX_MOMENTUM = {torch.bfloat16: 0.92, torch.float16: 0.99}


def ema_update_(averages: Iterable[Tensor], parameters: Iterable[Tensor], momentum: float) -> None:
    """Updates the exponential moving average of all of a model's tensors, in place and in one kernel.

    This is `average.lerp_(parameter, 1 - momentum)` for each pair, unrecorded by autograd. Integer tensors,
    such as BatchNorm's count, are copied. An average that is listed twice is updated twice. A call that
    raises changes nothing. A pair of DTensors, as FSDP2 makes, must be sharded alike: each rank then updates
    its own shard, with no communication.

    Args:
        averages: the tensors to update, such as `teacher.parameters()`. An expanded tensor is refused.
        parameters: as many tensors. A pair shares its shape and device; its dtypes and strides may differ.
        momentum: a number from 0, which copies, to 1, which changes nothing. Above 0.92 for bfloat16
            averages, or 0.99 for float16, rounding would stop them short of the parameters, so any such
            momentum but 1 is refused. Keep averages in float32.

    Example:
        >>> import torch, tilefuse
        >>> average = torch.zeros(2)
        >>> tilefuse.ema_update_([average], [torch.ones(2)], momentum=0.75)
        >>> average
        tensor([0.2500, 0.2500])
    """
    averages, parameters = list(averages), list(parameters)
    if len(averages) != len(parameters):
        raise ValueError(f"averages has {len(averages)} tensors, but parameters has {len(parameters)}")
    if not isinstance(momentum, (float, int)):
        raise TypeError(f"momentum must be a number; got {type(momentum).__name__}")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be from 0 to 1; got {momentum}")

    # Fast path: the checks below take longer than updating small tensors, so C++ tries the usual case first.
    if backends.can_launch_native():
        update = backends.launchers("native", "ema_update").try_update
        if update(averages, parameters, 1 - momentum, allow_half=momentum <= _MAX_MOMENTUM[torch.bfloat16]):
            return

    # Groups the pairs by device and dtypes. All are checked before any is changed.
    groups: dict[tuple[torch.device, torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    sharded, plain = [], checks.PLAIN_TYPES
    for index, (average, parameter) in enumerate(zip(averages, parameters, strict=True)):
        if type(average) not in plain or type(parameter) not in plain:
            _check_types(index, average, parameter)
            if is_dtensor(average):
                sharded.append(average)
                average, parameter = _local_shards(index, average, parameter)
        _check_layout(index, average, parameter)
        key = average.device, average.dtype, parameter.dtype
        if (group := groups.get(key)) is None:
            _check_dtypes(index, average, parameter, momentum)
        if average.numel():
            targets, sources = group or groups.setdefault(key, ([], []))
            targets.append(average)
            sources.append(parameter)
    chosen = [
        backends.choose("ema_update_", targets[0], sources[0])
        if targets[0].is_floating_point()
        else "reference"
        for targets, sources in groups.values()
    ]

    with torch.no_grad():
        for (targets, sources), backend in zip(groups.values(), chosen, strict=True):
            if backend == "reference":
                reference.ema_update_(targets, sources, momentum)
            else:
                _update(targets, sources, _weight(momentum, targets[0].device), backend)
    if sharded and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(sharded)  # a DTensor does not share its shard's counter


def _weight(momentum: float, device: torch.device) -> Tensor:
    """`1 - momentum` in float32. Outside a graph it stays on the CPU, and a GPU kernel takes it by value."""
    if torch.compiler.is_compiling():
        # Subtracted as a tensor, or torch 2.10 would compile a graph for each momentum.
        return (1 - checks.scalar(momentum, torch.float64, device)).float()
    return checks.scalar(1 - momentum, torch.float32, torch.device("cpu"))


def _check_types(index: int, average: object, parameter: object) -> None:
    if not isinstance(average, Tensor):
        raise TypeError(f"averages[{index}] must be a tensor; got {type(average).__name__}")
    if not isinstance(parameter, Tensor):
        raise TypeError(f"parameters[{index}] must be a tensor; got {type(parameter).__name__}")
    if is_dtensor(average) != is_dtensor(parameter):
        raise TypeError(f"only one of averages[{index}] and parameters[{index}] is a DTensor")


@torch.no_grad()
def _local_shards(index: int, average: Any, parameter: Any) -> tuple[Tensor, Tensor]:
    first, second = ((tuple(x.shape), x.placements, x.device_mesh) for x in (average, parameter))
    if first != second or any(x.is_partial() for x in average.placements):
        raise ValueError(
            f"the DTensors averages[{index}] and parameters[{index}] must have one shape, mesh and "
            f"placement, which is not partial; got {first} and {second}"
        )
    return average.to_local(), parameter.to_local()


def _check_layout(index: int, average: Tensor, parameter: Tensor) -> None:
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
    if _MAX_MOMENTUM.get(average.dtype, 1) < momentum < 1:
        raise ValueError(
            f"averages[{index}] is {average.dtype}, which would round away the steps of momentum {momentum}: "
            "keep the averages in float32"
        )


# average.lerp_(parameter, weight). Each list has one dtype. The launcher bumps the averages' versions.
_update = Kernel(
    "ema_update_(Tensor(a!)[] averages, Tensor[] parameters, Tensor weight, str backend) -> ()",
    "ema_update.update",
    lambda *_: None,
)
